"""Optimize straight after `torch.onnx.export`."""

import torch

import fusions
from fusions import testing

layer = torch.nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True).eval()
sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
program = torch.onnx.export(layer, (torch.randn(2, 5, 32),), dynamic_shapes=(sizes,))

result = fusions.optimize(program.model, ep="webgpu")
testing.assert_op_counts(result, MultiHeadAttention=1, Softmax=0, Erf=0)
testing.assert_same_values(program.model, result)
result.save("layer.onnx")
