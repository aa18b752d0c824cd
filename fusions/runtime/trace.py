"""Ask the real runtime where it puts each node, and what it executes."""

import dataclasses
import json
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from fusions.providers.names import CPU
from fusions.runtime.child import Child
from fusions.runtime.runner import Feed, Setup
from fusions.runtime.session import open_session, session_options


@dataclasses.dataclass(frozen=True)
class Assignment:
    owners: dict[str, str]
    """By node name. A node that the runtime converts to NHWC has another name."""
    uploads: int
    readbacks: int


@dataclasses.dataclass(frozen=True)
class Execution:
    ops: Counter[str]
    cpu_nodes: int
    dispatches: int = 0

    @property
    def nodes(self) -> int:
        return self.ops.total()


def assignment(model: Path, setup: Setup) -> Assignment:
    """Return the runtime's recorded owners and its Memcpy nodes. For a `Child` to call."""
    options = session_options(dataclasses.replace(setup, optimize=False))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "placed.onnx"))
        name = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(name, "placed.data")
        groups = (
            session := open_session(model, setup, options)
        ).get_provider_graph_assignment_info()
        owners = {node.name: group.ep_name for group in groups for node in group.get_nodes()}
        placed = onnx.load(options.optimized_model_filepath, load_external_data=False)
        del session
    pending, ops = [placed.graph], Counter[str]()
    while pending:
        nodes = pending.pop().node
        ops.update(node.op_type for node in nodes)
        pending += [each.g for node in nodes for each in node.attribute if each.HasField("g")]
    return Assignment(owners, ops["MemcpyFromHost"], ops["MemcpyToHost"])


def execution(child: Child, model: Path, setup: Setup, feed: Feed) -> Execution:
    """Run once with profiling. The profile has no GPU events, so dispatches come from the log."""
    found = child(_profile, model, setup, feed)
    return dataclasses.replace(found, dispatches=child.log().count("Starting program"))


def _profile(model: Path, setup: Setup, feed: Feed) -> Execution:
    options = session_options(setup)
    options.enable_profiling, options.log_severity_level = True, 1
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = open_session(model, setup, options)
        session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    kernels = [each["args"] for each in events if each["name"].endswith("_kernel_time")]
    ops = Counter(kernel["op_name"] for kernel in kernels)
    return Execution(ops, sum(kernel["provider"] == CPU for kernel in kernels))
