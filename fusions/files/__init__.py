"""Reading and writing models, with their weights left on disk."""

from fusions.files.plan import Plan, save
from fusions.files.reader import load

__all__ = ["Plan", "load", "save"]
