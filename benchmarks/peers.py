"""Run one other optimizer with its defaults: `peers.py NAME IN OUT TYPE HEADS WIDTH`."""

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


PEERS = {each.__name__: each for each in (onnxslim, onnxsim, onnxscript, transformers)}

if __name__ == "__main__":
    PEERS[sys.argv[1]](*sys.argv[2:])
