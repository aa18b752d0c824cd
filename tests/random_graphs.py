"""Seeded graphs of views, slices, shape arithmetic and integer work, with dynamic sizes."""

import numpy as np
import onnx
from mutations import pick
from onnx import helper, numpy_helper

# Lengths that tell the dimensions apart, so that a graph which runs at these runs at most others.
_LENGTHS = {"B": 5, "S": 7}


class Grower:
    """Adds one node at a time, and keeps it if it runs at the lengths above."""

    def __init__(self, rng):
        self.rng, self.opset = rng, pick(rng, [13, 14, 18, 21])
        self.nodes, self.constants = [], []
        self.inputs = [
            helper.make_tensor_value_info("x", 1, ["B", "S", 6]),
            helper.make_tensor_value_info("ids", 7, ["B", "S"]),
        ]
        self.values = {"x": np.ones((5, 7, 6), np.float32), "ids": np.ones((5, 7), np.int64)}

    def model(self, outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "g", self.inputs, results, self.constants)
        return helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)]
        )

    def constant(self, content, dtype=np.int64):
        name = f"k{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(content, dtype), name))
        return name

    def add(self, op, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def length(self, dim):
        """Compute a length from the input's, as a vector of one element."""
        factors = []
        for axis, prime in enumerate(_LENGTHS.values()):
            while dim and dim % prime == 0:
                dim //= prime
                factors.append(self.add("Gather", self.add("Shape", "x"), self.constant([axis])))
        total = self.constant([dim])
        for factor in factors:
            total = self.add("Mul", total, factor)
        return total

    def size_formula(self):
        left = self.length(pick(self.rng, [5, 7, 35, 10]))
        right = pick(self.rng, [self.constant([pick(self.rng, [1, 2, 3, -2, 8])]), self.length(7)])
        op = pick(self.rng, ["Add", "Sub", "Div", "Mod", "Min", "Max", "Mul", None])
        return (
            self.add(op, *pick(self.rng, [(left, right), (left, right), (right, left)]))
            if op
            else left
        )

    def step(self):
        rng = self.rng
        name = pick(rng, list(self.values)[-3:] if rng.random() < 0.8 else list(self.values))
        value, other = self.values[name], pick(rng, list(self.values))
        axis = int(rng.integers(-value.ndim, value.ndim)) if value.ndim else 0
        number = self.constant(pick(rng, [0, 1, 2, 3, -1]), value.dtype)

        def bound():
            fixed = self.constant([pick(rng, [0, 0, 1, 2, 3, -1, -2, 6, 2**63 - 1, -(2**63)])])
            return fixed if rng.random() < 0.7 else self.size_formula()

        def reshape():
            shape = list(value.shape)
            if len(shape) > 1 and rng.random() < 0.5:
                at = max(axis % len(shape), 1)
                shape[at - 1 : at + 1] = [shape[at - 1] * shape[at]]
            elif factors := [f for f in (2, 3, 5, 7) if shape and shape[axis] % f == 0]:
                at, factor = axis % len(shape), pick(rng, factors)
                shape[at : at + 1] = [factor, shape[at] // factor]
            parts = [self.length(dim) for dim in shape or [1]]
            zero = {"allowzero": 1} if self.opset >= 14 and rng.random() < 0.3 else {}
            if not zero and rng.random() < 0.4:  # The standard forbids a 0 beside a -1 there.
                parts[rng.integers(len(parts))] = self.constant([-1])
            return self.add("Reshape", name, self.add("Concat", *parts, axis=0), **zero)

        def count():
            end = self.add("Squeeze", self.size_formula())
            return self.add(
                "Range",
                self.constant(pick(rng, [0, 1, -2])),
                end,
                self.constant(pick(rng, [1, 1, 2])),
            )

        return pick(
            rng,
            [
                reshape,
                reshape,
                count,
                self.size_formula,
                lambda: self.add("Transpose", name, perm=rng.permutation(value.ndim).tolist()),
                lambda: self.add("Transpose", name, perm=rng.permutation(value.ndim).tolist()),
                lambda: self.add("Unsqueeze", name, self.constant([axis])),
                lambda: self.add("Squeeze", name, self.constant([axis])),
                lambda: self.add("Flatten", name, axis=axis),
                lambda: self.add(
                    "Slice",
                    name,
                    bound(),
                    bound(),
                    self.constant([axis]),
                    self.constant([pick(rng, [1, 1, 1, 2, -1])]),
                ),
                lambda: self.add(
                    "Gather", name, self.constant(pick(rng, [0, -1, [0], [1, 0]])), axis=axis
                ),
                lambda: self.add("Gather", self.constant(np.arange(60) / 7, np.float32), name),
                lambda: self.add("Concat", name, pick(rng, [name, other]), axis=axis),
                lambda: self.add("Expand", name, self.add("Shape", other)),
                lambda: self.add("Cast", name, to=pick(rng, [1, 6, 7, 9])),
                lambda: self.add("Shape", name),
                lambda: self.add(
                    "ConstantOfShape",
                    self.add("Shape", name),
                    value=numpy_helper.from_array(np.ones(1, value.dtype)),
                ),
                lambda: self.add(
                    pick(rng, ["Add", "Sub", "Mul", "Min", "Max"]), name, pick(rng, [number, other])
                ),
                lambda: self.add(
                    pick(rng, ["Less", "Equal", "GreaterOrEqual"]), name, pick(rng, [number, other])
                ),
                lambda: self.add(pick(rng, ["Or", "And", "Xor"]), name, other),
                lambda: self.add(pick(rng, ["Neg", "Abs", "Not", "Sign"]), name),
                lambda: self.add(
                    "Where",
                    name,
                    other,
                    other if rng.random() < 0.3 else self.constant(2, self.values[other].dtype),
                ),
                lambda: self.add("CumSum", name, self.constant(axis)),
                lambda: self.add(
                    "ReduceSum", name, self.constant([axis]), keepdims=int(rng.integers(2))
                ),
            ],
        )()


def random_graph(rng, execute):
    """`execute(model, feed)` returns the outputs by name, or None if the model does not run."""
    grower = Grower(rng)
    feed = dict(grower.values)
    for _ in range(rng.integers(6, 24)):
        kept = len(grower.nodes)
        try:
            name = grower.step()
        except (ValueError, OverflowError):
            name = None
        outputs = execute(grower.model([name]), feed) if name and name[0] == "v" else None
        if outputs is not None and 0 < outputs[name].size < 5000 and outputs[name].ndim <= 5:
            grower.values[name] = outputs[name]
        else:
            del grower.nodes[kept:]
    computed = list(grower.values)[2:] or [grower.add("Neg", "x")]
    return grower.model(dict.fromkeys([computed[-1], pick(rng, computed), pick(rng, computed)]))
