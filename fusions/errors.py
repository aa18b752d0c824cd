"""The errors that `fusions` raises, each with the exit code that the command gives it."""

import difflib
from collections.abc import Iterable


class FusionsError(Exception):
    """The base of every error that `fusions` raises on purpose."""

    exit_code = 2


class ModelError(FusionsError):
    """A model, a data file or a kernel table cannot be read, or is invalid."""


class OptionError(FusionsError):
    """An option names something that does not exist, or contradicts another."""


class WriteError(FusionsError):
    """The output cannot be written. Whatever was at its path is still there."""


class CheckError(FusionsError):
    """A result failed a check: its structure, its values or its operator counts."""

    exit_code = 1


class FallbackError(CheckError):
    """Nodes remain on the CPU although that was ruled out."""


class RunError(FusionsError):
    """ONNX Runtime could not run a model, so nothing was verified or measured."""

    exit_code = 3

    @classmethod
    def caused_by(cls, error: Exception) -> "RunError":
        """Restate one of the runtime's errors on one line."""
        return cls(" ".join(str(error).split()) or repr(error))


def unknown(kind: str, name: str, choices: Iterable[str]) -> OptionError:
    """Return the error for a misspelt name, suggesting the nearest choice."""
    spelling = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(name.lower(), spelling, n=1, cutoff=0.5):
        return OptionError(f"unknown {kind} {name!r}; did you mean {spelling[nearest[0]]!r}?")
    return OptionError(f"unknown {kind} {name!r}; choose from: {', '.join(spelling.values())}")
