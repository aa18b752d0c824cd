"""Decode as an application does that keeps each cache in one buffer. For a `Child` to call."""

import numpy as np
import onnxruntime as ort

from fusions.providers.names import WEBGPU
from fusions.runtime.session import open_session


def decode_in_place(model, setup, tokens, prompt, capacity):
    """Feed `prompt` tokens at once and the rest one by one. Return each step's last logits."""
    session = open_session(model, setup)
    binding, held = session.io_binding(), {}

    def buffer(name, content):
        if setup.provider != WEBGPU:
            return held.setdefault(name, ort.OrtValue.ortvalue_from_numpy(content))
        if name not in held:
            make = session.create_ortvalue_from_shape_and_type
            held[name] = make(content.shape, content.dtype, "webgpu")
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(content)], [held[name]])
        return held[name]

    binding.bind_output("logits", "cpu")
    for past in (each for each in session.get_inputs() if each.name.startswith("past")):
        stale = np.full((1, past.shape[1], capacity, past.shape[3]), 9, np.float32)
        binding.bind_ortvalue_input(past.name, cache := buffer(past.name, stale))
        binding.bind_ortvalue_output(past.name.replace("past", "present"), cache)
    scores = np.zeros((1, 1, session.get_outputs()[0].shape[-1]), np.float32)
    if setup.graph_capture:
        binding.bind_ortvalue_output("logits", buffer("logits", scores))
    found = []
    for start, end in zip([0, *range(prompt, len(tokens))], range(prompt, len(tokens) + 1)):
        given = {
            "input_ids": np.array([tokens[start:end]]),
            "position_ids": np.arange(start, end)[None],
            "attention_mask": np.ones((1, capacity if setup.graph_capture else end), np.int64),
        }
        for name, content in given.items():
            if not setup.graph_capture:
                binding.bind_cpu_input(name, content)
            elif name in held:
                buffer(name, content)
            else:
                binding.bind_ortvalue_input(name, buffer(name, content))
        session.run_with_iobinding(binding)
        if setup.graph_capture:
            ort.copy_tensors([held["logits"]], [ort.OrtValue.ortvalue_from_numpy(scores)])
        found.append(
            scores.copy() if setup.graph_capture else binding.get_outputs()[0].numpy().copy()
        )
    return np.concatenate(found, axis=1)
