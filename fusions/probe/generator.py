"""Choose an operator, a version and a type that a provider has a kernel for, and draft a case."""

from collections.abc import Collection

from fusions.analysis.schemas import signature, type_name
from fusions.errors import unknown
from fusions.graph import MICROSOFT, Type
from fusions.probe.case import Case
from fusions.probe.dice import Dice
from fusions.probe.draft import Draft, Operator
from fusions.probe.forms import FORMS
from fusions.probe.forms.table import VARIETY
from fusions.providers.kernels import Kernel, KernelTable

_OPSETS = (18, 21, 17, 13, 19, 22, 23, 12, 11, 10, 9)
_TYPES = {Type.FLOAT: 5, Type.FLOAT16: 3, Type.INT32: 1, Type.UINT32: 0.2, Type.BOOL: 1}
_TYPES |= dict.fromkeys((Type.UINT8, Type.INT8, Type.UINT4, Type.INT4), 1)
"""How often each is chosen, where a kernel has it."""

_WITHOUT_ARITHMETIC = frozenset({"If", "MemcpyFromHost", "MemcpyToHost"})


class Generator:
    def __init__(
        self, table: KernelTable, newest_opset: int, *, fp16: bool, only: Collection[str] = ()
    ) -> None:
        kernels = {
            f"{domain}.{op}" if domain else op: found
            for (domain, op), found in table.by_op.items()
            if domain in ("", MICROSOFT) and op not in _WITHOUT_ARITHMETIC
        }
        self.uncovered = sorted(kernels[name][0].op for name in kernels.keys() - FORMS.keys())
        """The operators that have a kernel and no form."""
        self._opsets = [each for each in _OPSETS if each <= newest_opset]
        self._types = [each for each in _TYPES if fp16 or each != Type.FLOAT16]
        self._kernels = {k: v for k, v in kernels.items() if k in FORMS and self._versions(v)}
        covered = {found[0].op for found in self._kernels.values()}
        if strays := set(only) - covered:
            raise unknown("operator", min(strays), covered)
        self.kinds = [k for k, found in self._kernels.items() if not only or found[0].op in only]

    def kind(self, seed: str) -> str:
        return self.kinds[Dice(f"kind {seed}").weighted([VARIETY[each] for each in self.kinds])]

    def case(self, kind: str, dice: Dice) -> Case:
        opset, kernels = dice.among(self._versions(self._kernels[kind]).items())
        domain, op = kernels[0].domain, kernels[0].op
        found = signature(domain, op, 1 if domain else opset)
        assert found is not None
        variable = found.input(1 if op == "Where" else 0)[1]
        admitted = found.admits(variable)
        held = {name for each in kernels for name in each.types.get(variable, admitted)} & admitted
        types = [each for each in self._types if type_name(each) in held] or [Type.FLOAT]
        dtype = types[dice.weighted([_TYPES[each] for each in types])]
        return FORMS[kind](Draft(dice, Operator(domain, op, opset, found, dtype)))

    def _versions(self, kernels: list[Kernel]) -> dict[int, list[Kernel]]:
        """Return the opsets in which some of an operator's kernels are chosen, with those."""
        domain, op = kernels[0].domain, kernels[0].op
        if domain:
            return {self._opsets[0]: kernels}
        known = {opset: signature(domain, op, opset) for opset in self._opsets}
        chosen = {
            opset: [each for each in kernels if each.covers(found.since)]
            for opset, found in known.items()
            if found is not None
        }
        return {opset: matching for opset, matching in chosen.items() if matching}
