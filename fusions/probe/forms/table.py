from collections.abc import Callable

from fusions.analysis.fact import register
from fusions.probe.case import Case
from fusions.probe.draft import Draft

Form = Callable[[Draft], Case]

FORMS: dict[str, Form] = {}
"""By the operator's name, which is qualified unless it is a standard one."""
VARIETY: dict[str, float] = {}
"""How many cases an operator gets, for each one that a plain operator gets."""


def form(*kinds: str, variety: float = 1) -> Callable[[Form], Form]:
    VARIETY.update(dict.fromkeys(kinds, variety))
    return register(FORMS, *kinds)
