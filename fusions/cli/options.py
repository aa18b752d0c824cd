"""Flags that several subcommands share."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fusions.errors import OptionError

if TYPE_CHECKING:
    from fusions.options import Options

Repeated = list[str] | None

Ep = Annotated[
    str | None,
    Option(help="The provider: webgpu, js, cpu or wasm, cuda, dml, acl, or a full name."),
]
Runtime = Annotated[
    Repeated,
    Option(
        metavar="NAME@VERSION",
        help="A release to aim at: onnxruntime@1.21, onnxruntime-web@1.23.2, transformers.js@3.8.",
    ),
]
Browser = Annotated[bool, Option("--browser", help="Run in the installed Chrome or Chromium.")]
Serve = Annotated[bool, Option("--serve", help="Print an address to open in any browser.")]
BindingLimit = Annotated[
    int | None,
    Option(metavar="MIB", help="The largest tensor that your adapters bind; 128 if not given."),
]
IgnoreNames = Annotated[
    bool, Option("--ignore-dim-names", help="Do not take axes that share a name to be equal.")
]
Kernels = Annotated[
    Path | None, Option(metavar="FILE", help="A captured kernel table, or OperatorKernels.md.")
]
Int64 = Annotated[bool, Option("--enable-int64", help="The runtime has enableInt64 on.")]
Adapter = Annotated[
    str, Option(help="nvidia or apple allows flash attention, which is wrong on some others.")
]
Capture = Annotated[bool, Option("--graph-capture", help="The runtime has enableGraphCapture on.")]
DeviceOnly = Annotated[
    bool, Option("--device-only", help="Use faster kernels that the CPU lacks, too.")
]
Assume = Annotated[
    Repeated, Option(metavar="no-padding", help="Masks are all ones, and positions count on.")
]
LastToken = Annotated[
    bool, Option("--last-token", help="Return the logits of the last position only.")
]
Assign = Annotated[Repeated, Option(metavar="GLOB=EP", help="Pin the owner of nodes, by name.")]
Dim = Annotated[Repeated, Option(metavar="NAME=N", help="Fix a named dimension.")]
InputShape = Annotated[Repeated, Option(metavar="NAME=N,N,..", help="Fix an input's shape.")]
Inputs = Annotated[
    list[Path] | None, Option(metavar="FILE.npz", help="Inputs to run, in place of made-up ones.")
]


def pairs[T](flag: str, given: Repeated, parse: Callable[[str], T]) -> dict[str, T]:
    found = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        try:
            if not name:
                raise ValueError
            found[name] = parse(value)
        except ValueError:
            raise OptionError(f"{flag} cannot read {text!r}; see --help for its form") from None
    return found


def by_name(assign: Repeated, dim: Repeated, input_shape: Repeated) -> "Options":
    """Parse the flags that say something of a named node, dimension or input."""
    return {
        "assign": pairs("--assign", assign, str),
        "dims": pairs("--dim", dim, int),
        "input_shapes": pairs("--input-shape", input_shape, _numbers),
    }


def _numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",") if each]


def names(given: Repeated) -> list[str]:
    return [name.strip() for each in given or () for name in each.split(",")]


def invite(address: str) -> None:
    print(f"Open {address} in a browser on this machine.", flush=True)


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner and the current step, on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console

    from fusions.report.terminal import plain

    with Console(stderr=True).status(plain(title)) as status:
        yield lambda step: status.update(plain(f"{title}: {step}"))
