"""A small encoder, decoder and convolutional network, spelt out as an exporter would."""

import numpy as np
import onnx
from helpers import parse


def _numbers(head):
    return f"""float zero = {{0}}, float half = {{0.5}}, float one = {{1}}, float two = {{2}},
    float root = {{1.4142135}}, float eps = {{1e-5}}, float scale = {{{head**-0.5}}},
    float minus = {{-inf}}, float low = {{-3.4028235e38}}, int64 i0 = {{0}}, int64 i1 = {{1}},
    int64 i2 = {{2}}, int64[1] a0 = {{0}}, int64[1] a1 = {{1}}, int64[1] a2 = {{2}},
    int64[1] last = {{-1}}, int64[1] middle = {{{head // 2}}}, int64[1] end = {{{head}}},
    int64[2] a12 = {{1,2}}, int64[4] heads = {{0,0,-1,{head}}},
    int64[3] merged = {{0,0,{4 * head}}}, int64[5] twice = {{1,1,2,1,1}},
    int64[4] repeated = {{0,4,-1,{head}}}"""


def _linear(out, source, rows, columns, weights, bias=True):
    weights.append(f"float[{rows},{columns}] W{out}")
    if not bias:
        return f"{out} = MatMul({source}, W{out})\n"
    weights.append(f"float[{columns}] Wb{out}")
    return f"{out}_m = MatMul({source}, W{out})\n{out} = Add(Wb{out}, {out}_m)\n"


def _norm(out, source, weights, centred, width=64):
    weights.append(f"float[{width}] Wpos{out}")
    text = f"{out}_d = Identity({source})\n"
    if centred:
        text = f"{out}_u = ReduceMean <axes = [-1]> ({source})\n{out}_d = Sub({source}, {out}_u)\n"
    return f"""{text}{out}_p = Pow({out}_d, two)
        {out}_v = ReduceMean <axes = [-1]> ({out}_p)
        {out}_e = Add({out}_v, eps)
        {out}_s = Sqrt({out}_e)
        {out}_n = Div({out}_d, {out}_s)
        {out} = Mul({out}_n, Wpos{out})\n"""


def _heads(out, source):
    return f"{out}_r = Reshape({source}, heads)\n{out} = Transpose <perm = [0,2,1,3]> ({out}_r)\n"


def _attend(n, query, key, value, guard):
    weights = (
        f"{n}bad = IsNaN({n}w)\n{n}p = Where({n}bad, zero, {n}w)"
        if guard
        else f"{n}p = Identity({n}w)"
    )
    return f"""{n}kt = Transpose <perm = [0,1,3,2]> ({key})
        {n}qk = MatMul({query}, {n}kt)
        {n}scaled = Mul({n}qk, scale)
        {n}masked = Add({n}scaled, bias)
        {n}w = Softmax <axis = -1> ({n}masked)
        {weights}
        {n}c = MatMul({n}p, {value})
        {n}t = Transpose <perm = [0,2,1,3]> ({n}c)
        {n}a = Reshape({n}t, merged)\n"""


def _model(inputs, weights, outputs, body, head=16):
    signature = f"({', '.join([*inputs, *weights])}) => ({', '.join(outputs)})"
    model = parse(f"g {signature} <{_numbers(head)}> {{\n{body}}}", opset=14)
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/{node.op_type}"
    return model


def encoder(layers=2):
    """Post-norm, with learned positions, Gelu and a padding mask."""
    weights = ["float[50,64] Wwords", "float[64,64] Wplaces"]
    body = """shape = Shape(input_ids)
        tokens = Gather(shape, i1)
        places = Range(i0, tokens, i1)
        placed = Gather(Wplaces, places)
        words = Gather(Wwords, input_ids)
        x0 = Add(words, placed)
        wide = Unsqueeze(attention_mask, a12)
        seen = Cast <to = 1> (wide)
        hidden = Sub(one, seen)
        bias = Mul(hidden, low)\n"""
    for layer in range(layers):
        n, x = f"l{layer}", f"x{layer}"
        for name in "qkv":
            body += _linear(n + name, x, 64, 64, weights) + _heads(f"{n}{name}h", n + name)
        body += _attend(n, f"{n}qh", f"{n}kh", f"{n}vh", guard=False)
        body += _linear(f"{n}o", f"{n}a", 64, 64, weights) + f"{n}r = Add({n}o, {x})\n"
        body += _norm(f"{n}x", f"{n}r", weights, True) + _linear(f"{n}u", f"{n}x", 64, 96, weights)
        body += f"""{n}g1 = Div({n}u, root)
            {n}g2 = Erf({n}g1)
            {n}g3 = Add({n}g2, one)
            {n}g4 = Mul({n}u, {n}g3)
            {n}g = Mul({n}g4, half)\n"""
        body += _linear(f"{n}d", f"{n}g", 96, 64, weights) + f"{n}z = Add({n}d, {n}x)\n"
        body += _norm(f"x{layer + 1}", f"{n}z", weights, True)
    inputs = [f"int64[batch,sequence] {name}" for name in ("input_ids", "attention_mask")]
    return _model(inputs, weights, [f"float[batch,sequence,64] x{layers}"], body)


def decoder(layers=2, head=16):
    """Pre-norm, with rotary embedding, grouped heads, a cache, and the NaN guard."""
    width, outputs = 4 * head, ["float[batch,sequence,50] logits"]
    weights = [f"float[50,{width}] Wwords", f"float[{head // 2}] Wposrate"]
    inputs = [f"int64[batch,sequence] {name}" for name in ("input_ids", "position_ids")]
    inputs.append("int64[batch,total] attention_mask")
    body = """x0 = Gather(Wwords, input_ids)
        shape = Shape(input_ids)
        tokens = Gather(shape, i1)
        cache = Shape(past_l0k)
        old = Gather(cache, i2)
        all = Add(old, tokens)
        keys = Range(i0, all, i1)
        queries = Range(old, all, i1)
        rows = Unsqueeze(queries, a1)
        causal = LessOrEqual(keys, rows)
        wide = Unsqueeze(attention_mask, a12)
        real = Cast <to = 9> (wide)
        seen = And(causal, real)
        bias = Where(seen, zero, minus)
        column = Unsqueeze(position_ids, last)
        place = Cast <to = 1> (column)
        angle = Mul(place, Wposrate)
        both = Concat <axis = -1> (angle, angle)
        cos3 = Cos(both)
        sin3 = Sin(both)
        cos = Unsqueeze(cos3, a1)
        sin = Unsqueeze(sin3, a1)\n"""
    for layer in range(layers):
        n, x = f"l{layer}", f"x{layer}"
        body += _norm(f"{n}x", x, weights, False, width)
        for name, count in zip("qkv", (4, 2, 2)):
            body += _linear(n + name, f"{n}x", width, count * head, weights, bias=False)
            body += _heads(f"{n}{name}h", n + name)
        for v in (f"{n}q", f"{n}k"):
            body += f"""{v}lo = Slice({v}h, a0, middle, last)
                {v}hi = Slice({v}h, middle, end, last)
                {v}neg = Neg({v}hi)
                {v}rot = Concat <axis = -1> ({v}neg, {v}lo)
                {v}cos = Mul({v}h, cos)
                {v}sin = Mul({v}rot, sin)
                {v}turned = Add({v}cos, {v}sin)\n"""
        for v, new in ((f"{n}k", f"{n}kturned"), (f"{n}v", f"{n}vh")):
            inputs.append(f"float[batch,2,past,{head}] past_{v}")
            outputs.append(f"float[batch,2,total,{head}] present_{v}")
            body += f"""present_{v} = Concat <axis = 2> (past_{v}, {new})
                {v}5 = Unsqueeze(present_{v}, a2)
                {v}e = Expand({v}5, twice)
                {v}all = Reshape({v}e, repeated)\n"""
        body += _attend(n, f"{n}qturned", f"{n}kall", f"{n}vall", guard=True)
        body += _linear(f"{n}o", f"{n}a", width, width, weights, bias=False)
        body += f"{n}r = Add({x}, {n}o)\n"
        body += _norm(f"{n}y", f"{n}r", weights, False, width)
        body += _linear(f"{n}u", f"{n}y", width, 96, weights, bias=False)
        body += f"{n}s = Sigmoid({n}u)\n{n}g = Mul({n}u, {n}s)\n"
        body += _linear(f"{n}d", f"{n}g", 96, width, weights, bias=False)
        body += f"x{layer + 1} = Add({n}r, {n}d)\n"
    body += _norm("final", f"x{layers}", weights, False, width)
    body += _linear("logits", "final", width, 50, weights, bias=False)
    return _model(inputs, weights, outputs, body, head)


def _convolution(out, source, inputs, outputs, weights, size=3, stride=1, group=1):
    weights.append(f"float[{outputs},{inputs // group},{size},{size}] W{out}")
    statistics = [f"{kind}{out}" for kind in ("Wposgain", "Wshift", "Wmean", "Wposvariance")]
    weights += [f"float[{outputs}] {name}" for name in statistics]
    settings = f"pads = {[size // 2] * 4}, strides = {[stride] * 2}, group = {group}"
    return f"""{out}_c = Conv <{settings}> ({source}, W{out})
        {out} = BatchNormalization({out}_c, {", ".join(statistics)})\n"""


def convolutional():
    """A stem, a pool, a residual block with a depthwise convolution, and a classifier."""
    weights = ["float[10,16] Wclasses", "float[10] Wbclasses"]
    body = _convolution("stem", "pixels", 3, 8, weights, stride=2)
    body += """positive = Relu(stem)
        pooled = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1], strides = [2,2]> (positive)\n"""
    body += _convolution("wide", "pooled", 8, 16, weights, size=1)
    body += "gate = Sigmoid(wide)\ngated = Mul(wide, gate)\n"
    body += _convolution("deep", "gated", 16, 16, weights, group=16)
    body += """joined = Add(deep, wide)
        features = Relu(joined)
        mean = GlobalAveragePool(features)
        flat = Flatten(mean)
        logits = Gemm <transB = 1> (flat, Wclasses, Wbclasses)\n"""
    return _model(["float[batch,3,height,width] pixels"], weights, ["float[batch,10] logits"], body)


def tied_decoder(words=512):
    """Its table is stored twice, once transposed, as exporters do."""
    model = decoder()
    table = np.random.default_rng(0).normal(0, 0.3, (words, 64)).astype(np.float32)
    for tensor in model.graph.initializer:
        if (content := {"Wwords": table, "Wlogits": table.T}.get(tensor.name)) is not None:
            tensor.CopyFrom(onnx.numpy_helper.from_array(content, tensor.name))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = words
    return model


DEEP = 4
"""From so many layers a decoder gets a second form."""


def deep_decoder():
    """Before 1.29 that form's kernel is wrong for heads of 16."""
    return decoder(DEEP, head=32)
