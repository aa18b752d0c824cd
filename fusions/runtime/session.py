"""Create and run ONNX Runtime sessions. These functions are for a `Child` to call."""

import functools
import importlib.util
from collections.abc import Collection, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from fusions.errors import RunError
from fusions.installed import onnxruntime
from fusions.providers.names import WEBGPU, short
from fusions.providers.releases import PLUGIN
from fusions.runtime.runner import Feed, Outcome, Setup

_keepers: dict[bool, Any] = {}
"""The runtime shares one device while any session lives. This holds one, by `lowest_limits`."""


@functools.cache
def webgpu_device() -> Any:
    if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        raise RunError(
            "the WebGPU provider is not installed; `pip install onnxruntime-ep-webgpu` adds it, "
            "and --browser needs none"
        )
    if not hasattr(onnxruntime(), "register_execution_provider_library"):
        version = onnxruntime().__version__
        raise RunError(f"onnxruntime {version} cannot load the WebGPU provider; use --browser")
    import onnxruntime_ep_webgpu

    library = onnxruntime_ep_webgpu.get_library_path()
    onnxruntime().register_execution_provider_library("webgpu", library)
    for device in onnxruntime().get_ep_devices():
        if device.ep_name == WEBGPU:
            return device
    raise RunError("no WebGPU adapter was found")


def check_available(provider: str) -> None:
    if provider == WEBGPU:
        webgpu_device()
    elif provider not in onnxruntime().get_available_providers():
        raise RunError(f"{provider} is not available in the installed onnxruntime")


def describe(provider: str) -> str:
    check_available(provider)
    where = f"onnxruntime {onnxruntime().__version__}"
    if provider == WEBGPU:
        where += f", plugin {metadata.version(PLUGIN)}"
    return f"{short(provider)} ({where})"


def session_options(setup: Setup) -> Any:
    options = onnxruntime().SessionOptions()
    options.log_severity_level = 4
    if not setup.optimize:
        options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
    # Under capture the runtime decides for itself which nodes may stay on the CPU.
    if not setup.cpu_fallback and not setup.graph_capture:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.enable_mem_pattern = not setup.graph_capture
    # Sessions that are timed in turn must not take each other's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(model: Path | bytes, setup: Setup, options: Any = None) -> Any:
    options = options or session_options(setup)
    check_available(setup.provider)
    providers: list[str] | None = [setup.provider]
    if setup.provider == WEBGPU:
        options.add_provider_for_devices([webgpu_device()], setup.webgpu_options)
        providers = None
    return onnxruntime().InferenceSession(
        model,
        options,
        providers,
        enable_fallback=False,
        disabled_optimizers=setup.disabled_optimizers,
    )


class Bound:
    """A session with some inputs and outputs, or all if it is `captured`, kept on the device."""

    def __init__(
        self, session: Any, feed: Feed, resident: Collection[str] = (), *, captured: bool = False
    ) -> None:
        self._session, self._binding = session, session.io_binding()
        self._inputs = {k: self._on_device(v) for k, v in feed.items() if captured or k in resident}
        self._upload(feed, self._inputs)
        self._refreshed = [name for name in self._inputs if name not in resident]
        self._outputs: list[Any] = []
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            if captured:
                element = onnx.TensorProto.DataType.Value(output.type[7:-1].upper())
                like = np.empty(output.shape, onnx.helper.tensor_dtype_to_np_dtype(element))
                self._outputs.append((self._on_device(like), like))
                self._binding.bind_ortvalue_output(output.name, self._outputs[-1][0])
            else:
                self._binding.bind_output(
                    output.name, "webgpu" if output.name in resident else "cpu"
                )

    def run(self, feed: Feed) -> list[Any]:
        """Run, and return the outputs if they are captured."""
        self._upload(feed, self._refreshed)
        for name in feed.keys() - self._inputs.keys():
            self._binding.bind_cpu_input(name, feed[name])
        self._session.run_with_iobinding(self._binding)
        results = [np.empty_like(like) for _, like in self._outputs]
        if results:
            hosts = [onnxruntime().OrtValue.ortvalue_from_numpy(each) for each in results]
            onnxruntime().copy_tensors([value for value, _ in self._outputs], hosts)
        return results

    def _on_device(self, like: Any) -> Any:
        return self._session.create_ortvalue_from_shape_and_type(like.shape, like.dtype, "webgpu")

    def _upload(self, feed: Feed, names: Collection[str]) -> None:
        if names := [name for name in names if feed[name].size]:
            hosts = [onnxruntime().OrtValue.ortvalue_from_numpy(feed[name]) for name in names]
            onnxruntime().copy_tensors(hosts, [self._inputs[name] for name in names])


def run(model: Path | bytes, setup: Setup, feeds: Sequence[Feed]) -> list[Outcome]:
    """Run each feed through one session. Return its outputs by name, or why it failed."""
    _keepers.pop(not setup.lowest_limits, None)
    session = open_session(model, setup)
    if setup.keep_device and setup.provider == WEBGPU:
        _keepers.setdefault(setup.lowest_limits, session)
    names = [output.name for output in session.get_outputs()]
    bound = Bound(session, feeds[0], captured=True) if setup.graph_capture else None
    outcomes: list[Outcome] = []
    for feed in feeds:
        try:
            outcomes.append(dict(zip(names, bound.run(feed) if bound else session.run(None, feed))))
        except Exception as error:  # The runtime's errors share no narrower base.
            outcomes.append(RunError.caused_by(error))
    return outcomes
