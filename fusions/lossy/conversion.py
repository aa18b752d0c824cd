"""The order of the lossy stage."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from fusions import allowlists, finishing, weights
from fusions.conventions import caches
from fusions.errors import CheckError, OptionError
from fusions.graph import FP16_MAX, Array, Type, label
from fusions.lossy import dynamic_int8, halving, preparing, quantizing
from fusions.lossy.caches import narrow_caches
from fusions.lossy.calibration import Calibration
from fusions.lossy.dtypes import Dtype
from fusions.lossy.matrices import Matrix, matrices
from fusions.lossy.quantizing import Rounded
from fusions.pipeline import Progress
from fusions.providers.names import short
from fusions.report.data import Conversion, Layer
from fusions.rewrite import Editor, Pass
from fusions.rewrite.workspace import Workspace
from fusions.runtime.reference import Feeds
from fusions.runtime.runner import Setup

_RESTATING, _HALVING, _QUANTIZING = allowlists.LOSSY
_UNCALIBRATED = (
    "The model takes no made-up inputs, so its weights are plainly rounded and it still computes "
    "in fp32. --inputs lifts that. The runtime said: {}"
)


@dataclasses.dataclass(frozen=True)
class Converter:
    workspace: Workspace
    dtype: Dtype
    calibration: Feeds | bool
    blames: bool
    """Whether each layer's share of the error is wanted in any case."""
    progress: Progress

    def restate(self) -> None:
        """Undo an earlier, dynamic quantization, so that the exact passes find their patterns."""
        if self.workspace.kinds["DynamicQuantizeLinear"]:
            dynamic_int8.restate(self._editor(_RESTATING), keep_bytes=self.dtype.bits == 8)

    def convert(self) -> Conversion:
        """Convert a model on which the exact passes have run. They must then run again."""
        workspace, dtype = self.workspace, self.dtype
        workspace.liberties = dataclasses.replace(workspace.liberties, growth=False)
        if dtype.bits:
            preparing.expose_products(self._editor(_QUANTIZING))
        if dtype.is_half:
            preparing.soften_masks(self._editor(_HALVING))
        workspace.sweep_up()
        finishing.make_runnable(workspace)
        found = matrices(self._editor(_HALVING))
        chosen = self._quantizable(found)
        with contextlib.ExitStack() as stack:
            seen = self._calibrated(stack, chosen)
            rounded, harms = self._rounded(found, chosen, seen)
            layers = [self._layer(each, rounded.get(each), harms) for each in found]
            for matrix, each in rounded.items():
                quantizing.store(self._editor(_QUANTIZING), matrix, each.stored)
            if dtype.is_half:
                self._halve(seen)
        workspace.sweep_up()
        return Conversion(dtype.name, seen.source if seen else None, layers)

    def _editor(self, name: str) -> Editor:
        by = Pass(name, "", providers=allowlists.LOSSY[name], fuses=False, gain="a smaller type")
        return Editor(self.workspace, dataclasses.replace(by, moves=name != _HALVING))

    def _note(self, text: str) -> None:
        self.workspace.journal.notes[text] = None

    def _quantizable(self, found: list[Matrix]) -> list[Matrix]:
        if (bits := self.dtype.bits) is None:
            return []
        editor, journal = self._editor(_QUANTIZING), self.workspace.journal
        chosen = [each for each in found if quantizing.fits(editor, each, bits)]
        products = [node for each in found for node in each.products]
        if products and not any(each.products for each in chosen):
            refused = (journal.refusals.get(node, {}) for each in found for node in each.readers)
            reason = next(by[_QUANTIZING].text for by in refused if _QUANTIZING in by)
            target = short(self.workspace.target.provider)
            raise OptionError(f"--dtype {self.dtype.name} does not suit {target}: {reason}")
        return chosen

    def _calibrated(self, stack: contextlib.ExitStack, chosen: list[Matrix]) -> Calibration | None:
        products = [node for each in chosen for node in each.products if self.dtype.bits == 4]
        if self.calibration is False and self.dtype.is_half:
            self._note("No ranges were measured, so the result may overflow in fp16.")
        if self.calibration is False or not (products or self.dtype.is_half or self.blames):
            return None
        target = self.workspace.target
        setup = Setup(target.provider) if target.device_only and target.provider else Setup()
        given = None if self.calibration is True else self.calibration
        seen = stack.enter_context(Calibration(self.workspace.facts, given, setup, self.progress))
        if failure := seen.observe(ranges=self.dtype.is_half, products=products):
            self._note(_UNCALIBRATED.format(failure))
        return seen

    def _rounded(
        self, found: list[Matrix], chosen: list[Matrix], seen: Calibration | None
    ) -> tuple[dict[Matrix, Rounded], dict[Matrix, float]]:
        """Also return the harm that each matrix does, where that was measured."""
        bits, half, spool = self.dtype.bits or 16, self.dtype.is_half, weights.Spool()
        rounded = {}
        for number, matrix in enumerate(chosen, 1):
            self.progress(f"round layer {number} of {len(chosen)}")
            feedback = seen.feedback(matrix) if seen and bits == 4 else None
            rounded[matrix] = quantizing.round_matrix(matrix, bits, feedback, half, spool)
        if seen is None or not seen.source or not (self.blames or (chosen and bits == 4)):
            return rounded, {}
        changes: dict[Matrix, Callable[[], Array]] = {k: v.values for k, v in rounded.items()}
        changes |= {} if rounded else {each: _in_half(each) for each in found}
        harms, editor = dict(seen.harms(changes)), self._editor(_QUANTIZING)
        total = sum(each.tensor.size for each in chosen)
        for matrix in quantizing.most_sensitive(harms, total) if bits == 4 else ():
            if quantizing.fits(editor, matrix, 8):
                finer = quantizing.round_matrix(matrix, 8, None, half, spool)
                harms[matrix] *= (finer.error / rounded[matrix].error) ** 2
                rounded[matrix] = finer
        return rounded, harms

    def _layer(
        self, matrix: Matrix, rounded: Rounded | None, harms: Mapping[Matrix, float]
    ) -> Layer:
        name, tensor, half = label(matrix.readers[0]), matrix.tensor, self.dtype.is_half
        total = sum(harms.values())
        share = harms[matrix] / total if total and matrix in harms else None
        is_half = half or tensor.dtype == Type.FLOAT16
        if rounded is None:
            size = tensor.size * (2 if is_half else 4)
            return Layer(name, "fp16" if is_half else "fp32", tensor.nbytes, size, None, share)
        bits, codes, scales, _ = rounded.stored
        size = codes.nbytes + scales.size * (2 if is_half else 4)
        return Layer(name, f"{bits} bits", tensor.nbytes, size, rounded.error, share)

    def _halve(self, seen: Calibration | None) -> None:
        self.progress("convert to fp16")
        editor, model = self._editor(_HALVING), self.workspace.model
        names = caches(model)
        for value in (each for each in model.graph.outputs if each.name in names):
            if seen and seen.peak(value) > FP16_MAX:
                raise CheckError(f"the cache {value.name!r} leaves the range of fp16")
        unfit = {
            v for node in editor.nodes() for v in node.outputs if seen and seen.may_leave_fp16(v)
        }
        editor.restructure(narrow_caches)
        halving.halve(editor, unfit)


def _in_half(matrix: Matrix) -> Callable[[], Array]:
    return lambda: matrix.tensor.numpy().astype(np.float16).astype(matrix.tensor.dtype.numpy())
