"""Run another optimizer or converter: `peers.py NAME IN OUT [TYPE HEADS WIDTH]`."""

import sys


def onnxslim(source, result, *_):
    import onnxslim

    onnxslim.slim(source, result)


def onnxsim(source, result, *_):
    import onnx
    import onnxsim

    onnx.save(onnxsim.simplify(source)[0], result)


def onnxscript(source, result, *_):
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    onnx_ir.save(optimize_for_ort(onnx_ir.load(source))[0], result)


def transformers(source, result, model_type, heads, width):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(source, model_type, int(heads), int(width), opt_level=0)
    model.save_model_to_file(result)


def _in_fp16(model, result):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    halved = OnnxModel(
        convert_float_to_float16(model, keep_io_types=["logits"], disable_shape_infer=True)
    )
    halved.topological_sort()
    halved.save_model_to_file(result)


def fp16(source, result):
    import onnx

    _in_fp16(onnx.load(source), result)


def q4f16(source, result):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (quantizer := MatMulNBitsQuantizer(source, block_size=32, is_symmetric=True)).process()
    _in_fp16(quantizer.model.model, result)


CONVERTERS = {each.__name__: each for each in (fp16, q4f16)}
PEERS = {each.__name__: each for each in (onnxslim, onnxsim, onnxscript, transformers)}

if __name__ == "__main__":
    (PEERS | CONVERTERS)[sys.argv[1]](*sys.argv[2:])
