"""For each operator, how to draft a valid node of it. Importing a module enters its forms."""

from fusions.probe.forms import (
    attention,
    elementwise,
    indexing,
    movement,
    norms,
    products,
    quantized,
    recurrent,
    reductions,
    windows,
)
from fusions.probe.forms.table import FORMS

__all__ = [
    "FORMS",
    "attention",
    "elementwise",
    "indexing",
    "movement",
    "norms",
    "products",
    "quantized",
    "recurrent",
    "reductions",
    "windows",
]
