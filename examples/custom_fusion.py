"""A fusion of your own: x * tanh(softplus(x)) becomes Mish."""

import onnx

import fusions
from fusions import Match, op, testing, var

x = var()


@fusions.rule(x * op.Tanh(op.Softplus(x)), providers={"cpu"})
def mish_fusion(m: Match):
    m.require(m.has("Mish"), "Mish needs opset 18")
    return m.op.Mish(m[x])


model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 18]>
    g (float[N] x) => (float[N] y) { s = Softplus(x)  t = Tanh(s)  y = Mul(t, x) }
""")
result = fusions.optimize(model, ep="cpu", pipeline=fusions.Pipeline().add(mish_fusion))
testing.assert_op_counts(result, Mish=1, Tanh=0)
testing.assert_same_values(model, result)
