"""Reading and writing models, with their weights left on disk."""

from fusions.files.reader import load
from fusions.files.writer import save

__all__ = ["load", "save"]
