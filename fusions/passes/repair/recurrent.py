"""Other forms of LSTM and GRU."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.fact import Site
from fusions.graph import Type
from fusions.passes.repair.pieces import Outputs, cropped, padded
from fusions.rewrite import Match
from fusions.rewrite.reshaping import expand, reshape

_MOST_STEPS = 128
_SATURATING = 30.0
"""Its Sigmoid rounds to 1."""
_USUAL = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh")}
_PARAMETERS = dict.fromkeys(("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"), 0)
_PARAMETERS |= {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1, "HardSigmoid": 2}

Activation = Callable[[ir.Value], ir.Value]
State = list[ir.Value]


def bias_in_weights(m: Match, node: Site) -> Outputs:
    if not node.has("B"):
        return None
    if node.attribute("linear_before_reset"):
        return _with_steady_unit(m, node)
    half = node.fixed("W", 1)
    column = m.op.Unsqueeze(m.op.Add(*_parts(m, node.value("B"), 2, half, 1)), axes=[2])
    wider = m.op.Concat(node.value("W"), column, axis=2)
    return m.copy_all(node.node, padded(m, node.value("X"), {2: (0, 1)}, 1.0), wider, B=None)


def _with_steady_unit(m: Match, node: Site) -> Outputs:
    """Give a GRU one more unit, which stays at 1, and whose weights are the recurrent bias."""
    if node.attribute("clip") or node.attribute("activations"):
        return None
    (ways, _, hidden), dtype = node.shape("R", 3), node.dtype().numpy()
    hidden = dims.number(hidden)
    shut = np.zeros((3, hidden + 1, hidden + 1), dtype)
    shut[0, hidden, hidden] = _SATURATING

    def widened(name: str, bias: ir.Value) -> ir.Value:
        matrix = m.op.Concat(node.value(name), m.op.Unsqueeze(bias, axes=[2]), axis=2)
        columns = m.shape(matrix)[2]
        by_gate = padded(m, reshape(m, matrix, (ways, 3, hidden, columns)), {2: (0, 1)})
        by_gate = m.op.Add(by_gate, shut) if name == "R" else by_gate
        return reshape(m, by_gate, (ways, 3 * (hidden + 1), columns))

    biases = _parts(m, node.value("B"), 2, 3 * hidden, 1)
    start = node.operand("initial_h") or expand(
        m, m.constant(0.0, node.dtype()), (ways, node.length("X", 1), hidden)
    )
    source, start = (padded(m, each, {2: (0, 1)}, 1.0) for each in (node.value("X"), start))
    wide = m.copy_all(
        node.node,
        source,
        *map(widened, "WR", biases),
        B=None,
        initial_h=start,
        hidden_size=hidden + 1,
    )
    return [cropped(m, v, {len(m.shape(v)) - 1: (0, 1)}) if v.name else v for v in wide]


def _parts(m: Match, value: ir.Value, count: int, each: int, axis: int) -> Sequence[ir.Value]:
    return m.emit("Split", value, outputs=count, axis=axis, split=[each] * count)


def step_by_step(m: Match, node: Site) -> Outputs:
    steps = m.fixed(node.length("X", 0), "number of steps")
    m.require(0 < steps <= _MOST_STEPS, f"it has over {_MOST_STEPS} steps")
    direction, activations = node.attribute("direction", "forward"), _activations(m, node)
    orders = [range(steps)] * (direction != "reverse")
    orders += [range(steps)[::-1]] * (direction != "forward")
    ways = []
    for way, order in enumerate(orders):
        own = [next(activations) for _ in _USUAL[node.node.op_type]]
        ways.append(_Direction(m, node, way, own).run(order))
    return [_stacked(m, column, 0 if index else 1) for index, column in enumerate(zip(*ways))]


def _stacked(m: Match, values: Sequence[ir.Value], axis: int) -> ir.Value:
    lifted = [m.op.Unsqueeze(each, axes=[axis]) for each in values]
    return m.op.Concat(*lifted, axis=axis) if lifted[1:] else lifted[0]


def _activations(m: Match, node: Site) -> Iterator[Activation]:
    """Each activation takes the next of the parameters that it has."""
    numbers = {name: iter(node.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")}
    spellings = {name.lower(): name for name in _PARAMETERS}
    for given in node.attribute("activations") or _USUAL[node.node.op_type] * 2:
        op = m.need(spellings.get(given.lower()), f"no operator computes {given}")
        own = {name: next(numbers[name], None) for name in list(numbers)[: _PARAMETERS[op]]}
        yield lambda x, op=op, own=own: m.emit(op, x, **own)[0]  # type: ignore[misc]


@dataclasses.dataclass
class _Direction:
    m: Match
    node: Site
    way: int
    activations: list[Activation]

    def run(self, order: range) -> list[ir.Value]:
        """Return the result of every step, and the last state."""
        m, node = self.m, self.node
        is_lstm, hidden = node.node.op_type == "LSTM", node.fixed("R", 2)
        zero = m.constant(0.0, node.dtype())
        nothing = expand(m, zero, (node.length("X", 1), hidden))
        state = [self._own(name) or nothing for name in ("initial_h", "initial_c")[: 1 + is_lstm]]
        inputs = m.op.MatMul(node.value("X"), self._matrix("W"))
        first_bias, later_bias = self._biases()
        inputs = m.op.Add(inputs, first_bias) if first_bias else inputs
        results = {}
        for step in order:
            fed = m.op.Gather(inputs, np.array(step))
            new = (self._lstm if is_lstm else self._gru)(fed, later_bias, state)
            state = [self._until_end(step, *pair) for pair in zip(new, state)]
            results[step] = self._until_end(step, new[0], zero)
        outputs = _stacked(m, [results[step] for step in sorted(results)], 0)
        return [outputs, *(self._until_end(0, each, zero) for each in state)]

    def _lstm(self, fed: ir.Value, bias: ir.Value | None, state: State) -> State:
        m, (hidden, cell), (f, g, h) = self.m, state, self.activations
        total = m.op.Add(fed, self._recurred(hidden, bias))
        opening, showing, keeping, news = self._gates(total, 4)
        peepholes = self._own("P")
        looks = self._gates(peepholes, 3) if peepholes else [None] * 3

        def gate(value: ir.Value, look: ir.Value | None, seen: ir.Value) -> ir.Value:
            return f(self._clipped(m.op.Add(value, m.op.Mul(look, seen)) if look else value))

        opened = gate(opening, looks[0], cell)
        is_coupled = self.node.attribute("input_forget")
        kept = m.op.Sub(1.0, opened) if is_coupled else gate(keeping, looks[2], cell)
        cell = m.op.Add(m.op.Mul(kept, cell), m.op.Mul(opened, g(self._clipped(news))))
        return [m.op.Mul(gate(showing, looks[1], cell), h(cell)), cell]

    def _gru(self, fed: ir.Value, bias: ir.Value | None, state: State) -> State:
        m, (hidden,), (f, g) = self.m, state, self.activations
        new, old = self._gates(fed, 3), self._gates(self._recurred(hidden, bias), 3)
        kept, reset = (f(self._clipped(m.op.Add(*pair))) for pair in zip(new[:2], old))
        if self.node.attribute("linear_before_reset"):
            recalled = m.op.Mul(reset, old[2])
        else:
            recalled = self._gates(self._recurred(m.op.Mul(reset, hidden), bias), 3)[2]
        news = g(self._clipped(m.op.Add(new[2], recalled)))
        return [m.op.Add(m.op.Mul(m.op.Sub(1.0, kept), news), m.op.Mul(kept, hidden))]

    def _own(self, name: str) -> ir.Value | None:
        given = self.node.operand(name)
        return given and self.m.op.Gather(given, np.array(self.way))

    def _matrix(self, name: str) -> ir.Value:
        return self.m.op.Transpose(self._own(name), perm=[1, 0])

    def _biases(self) -> Sequence[ir.Value | None]:
        both = self._own("B")
        return _parts(self.m, both, 2, self.node.fixed("R", 1), 0) if both else (None, None)

    def _recurred(self, hidden: ir.Value, bias: ir.Value | None) -> ir.Value:
        product = self.m.op.MatMul(hidden, self._matrix("R"))
        return self.m.op.Add(product, bias) if bias else product

    def _gates(self, value: ir.Value, count: int) -> Sequence[ir.Value]:
        last = len(self.m.shape(value)) - 1
        return _parts(self.m, value, count, self.node.fixed("R", 2), last)

    def _clipped(self, value: ir.Value) -> ir.Value:
        limit = self.node.attribute("clip")
        return self.m.op.Clip(value, min=-limit, max=limit) if limit else value

    def _until_end(self, step: int, value: ir.Value, otherwise: ir.Value) -> ir.Value:
        m, lengths = self.m, self.node.operand("sequence_lens")
        if lengths is None:
            return value
        ends = m.op.Unsqueeze(m.cast(lengths, Type.FLOAT), axes=[1])
        return m.op.Where(m.op.Greater(ends, float(step)), value, otherwise)
