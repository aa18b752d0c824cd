"""A small model with its inputs, and the text in which the two are kept."""

import dataclasses
import json
import re
import textwrap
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
        truth = "".join(re.findall(r"^# truth: (.*\n)", text, re.MULTILINE))
        recipes = json.loads(line[1]) if line else {}
        parse = onnx.parser.parse_model
        return cls(parse(text), recipes, parse(truth) if truth else None)

    @property
    def text(self) -> str:
        truth = textwrap.indent(_spelt(self.truth), "# truth: ") if self.truth else ""
        return f"# feed: {json.dumps(self.recipes)}\n{_spelt(self.model)}{truth}"

    def feed(self, seed: int = 0) -> Feed:
        types = {each.name: each.type.tensor_type.elem_type for each in self.model.graph.input}
        generator = np.random.default_rng(seed)
        return {
            name: content_of(recipe, onnx.helper.tensor_dtype_to_np_dtype(types[name]), generator)
            for name, recipe in self.recipes.items()
        }


def _spelt(model: onnx.ModelProto) -> str:
    """Put the model's header on one line."""
    header, _, graph = onnx.printer.to_text(model).partition("\n>\n")
    for tensor in (each for each in model.graph.initializer if f" {each.name} = ..." in graph):
        packed = ",".join(map(str, tensor.int32_data))  # onnx reads 4-bit types, but prints none.
        graph = graph.replace(f" {tensor.name} = ...", f" {tensor.name} = {{{packed}}}")
    return f"<{' '.join(header[1:].split())}>\n{re.sub(r' +$', '', graph, flags=re.MULTILINE)}\n"


def content_of(recipe: Recipe, dtype: np.dtype, generator: np.random.Generator) -> np.ndarray:
    if "values" in recipe:
        content = np.array(recipe["values"], dtype)
        return content.reshape(recipe.get("shape", content.shape))
    low, high = recipe["range"]
    if dtype.kind == "f":
        return np.array(generator.uniform(low, high, recipe["shape"]), dtype)
    return np.array(generator.integers(low, high, recipe["shape"], endpoint=True)).astype(dtype)
