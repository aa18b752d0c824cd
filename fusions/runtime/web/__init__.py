"""Run models in a browser, through onnxruntime-web."""
