"""Everything that runs a model. ONNX Runtime is driven in a child process, since it can crash."""
