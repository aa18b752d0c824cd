"""A small model with its inputs, and the text in which the two are kept."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from fusions.runtime.runner import Feed

Recipe = Mapping[str, Any]
"""For one input: its `values`, or a `shape` and the `range` that they are drawn from."""


@dataclasses.dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    recipes: Mapping[str, Recipe]
    truth: onnx.ModelProto | None = None
    """What to run on the CPU in the model's place, if the CPU has no kernel for that."""

    @classmethod
    def parse(cls, text: str) -> "Case":
        line = re.search(r"^# feed: (.*)$", text, re.MULTILINE)
        return cls(onnx.parser.parse_model(text), json.loads(line[1]) if line else {})

    @property
    def text(self) -> str:
        return f"# feed: {json.dumps(self.recipes)}\n{onnx.printer.to_text(self.model)}\n"

    def feed(self) -> Feed:
        types = {each.name: each.type.tensor_type.elem_type for each in self.model.graph.input}
        generator = np.random.default_rng(0)
        return {
            name: content_of(recipe, onnx.helper.tensor_dtype_to_np_dtype(types[name]), generator)
            for name, recipe in self.recipes.items()
        }


def content_of(recipe: Recipe, dtype: np.dtype, generator: np.random.Generator) -> np.ndarray:
    if "values" in recipe:
        content = np.array(recipe["values"], dtype)
        return content.reshape(recipe.get("shape", content.shape))
    low, high = recipe["range"]
    if dtype.kind == "f":
        return np.array(generator.uniform(low, high, recipe["shape"]), dtype)
    return np.array(generator.integers(low, high, recipe["shape"], endpoint=True)).astype(dtype)
