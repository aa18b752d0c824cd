"""The pass reference, generated from the passes and from cases in the golden format."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fusions.errors import OptionError
from fusions.providers.names import short
from fusions.rewrite import Pass

_INTRODUCTION = """# Passes

The passes run in the order of this table, and again until nothing changes. `--skip` and `--only`
take their names. Level 1 passes emit standard ONNX; Level 2 passes need `--ep`, and may use ONNX
Runtime's own operators. A pass with both levels waits for Level 2 if the model's opset has no
standard operator for its result. The last column names the providers for which a pass applies.
"""
_NOTATION = """\
The examples are in ONNX's text format, where an input whose name starts with `W` stands for a
weight. A result is what the whole command gives, so other passes may have had a part in it. In a
result, `W[8,4]` is a weight of that shape, `_` is an operand that is left out, `@` says where a
node runs, and "stops if" is a [check](same-model.md) that the model makes when it runs.
"""
_COMMENT = re.compile(r"^ *#.*\n|^<ir_version.*\n", re.MULTILINE)


class Example(NamedTuple):
    caption: str
    flags: str
    opset: str
    before: str
    after: list[str]


def comments(text: str, key: str) -> list[str]:
    """Return what follows each `# key:` in a case."""
    return re.findall(rf"^ *# {key}: ?(.*)$", text, re.MULTILINE)


def examples_in(folder: Path) -> dict[str, Example]:
    """Read the cases that say which pass they show."""
    found = {}
    for path in sorted(folder.glob("*.onnxtxt")):
        text = path.read_text(encoding="utf-8")
        for name in comments(text, "shows"):
            caption = " ".join(re.findall(r"^# (?!\w+:)(.*)$", text, re.MULTILINE))
            flags, opset = "".join(comments(text, "run")), re.findall(r'"" *: *(\d+)', text)
            before = _COMMENT.sub("", text).strip()
            found[name] = Example(
                caption, flags, "".join(opset[:1]), before, comments(text, "expect")
            )
    if not found:
        raise OptionError(f"{folder} has no .onnxtxt file with a `# shows:` line")
    return found


def allowlist(each: Pass) -> str:
    return "any" if each.providers is None else ", ".join(sorted(map(short, each.providers)))


def markdown(passes: Sequence[Pass], examples: Mapping[str, Example]) -> str:
    """A pass that runs at both levels is listed where it first runs."""
    by_name = {each.name: [other for other in passes if other.name == each.name] for each in passes}
    table = ["| Pass | Level | Providers |", "|---|---|---|"]
    sections = [_NOTATION] if examples else []
    for name, forms in by_name.items():
        levels = "; ".join(str(each.level) for each in forms)
        table.append(
            f"| [{name}](#{name.lower()}) | {levels} | {'; '.join(map(allowlist, forms))} |"
        )
        summary = forms[0].summary.replace("*", r"\*")
        sections.append(f"## {name}\n\n{summary}\n")
        if name in examples:
            sections.append(_shown(examples[name]))
    return "\n".join([_INTRODUCTION, *table, "", *sections])


def _shown(example: Example) -> str:
    flags = f"with `{example.flags}`" if example.flags else "with no flags"
    lines = [
        f"*{example.caption}* Before, in opset {example.opset}:",
        f"```text\n{example.before}\n```",
        f"After, {flags}:",
        "\n".join(["```text", *example.after, "```"]),
    ]
    return "\n\n".join(lines) + "\n"
