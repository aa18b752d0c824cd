"""One small file for each rewrite. `pipeline.py` gives their order, `allowlists.py` their reach."""

import functools
import importlib
import pkgutil

from fusions.rewrite import Pass


@functools.cache
def built_in() -> dict[str, Pass]:
    found = {}
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        members = vars(importlib.import_module(module.name)).values()
        found.update({each.name: each for each in members if isinstance(each, Pass)})
    return found
