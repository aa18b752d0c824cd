"""What a hazard is: a form of a node that a kernel gets wrong or rejects, and the ways round it."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from fusions.analysis import dims
from fusions.analysis.dims import Dim
from fusions.analysis.fact import Site
from fusions.analysis.facts import Facts
from fusions.graph import MICROSOFT
from fusions.providers.releases import Span


class Answer(enum.IntEnum):
    """Whether a node has a hazard. Only NO lets a new node in."""

    NO = 0
    MAYBE = 1
    YES = 2


class Bound(NamedTuple):
    """An answer that depends on a size, and so can be checked when the model runs."""

    size: Dim
    most: int
    violation: str
    """What it means for the size to be more, and which flag lifts the limit."""


class Way(enum.Enum):
    """An exact restatement of a node. `passes/repair` builds each. The cheaper come first."""

    # Attention and norms.
    CPU_ONLY = "Add a padding mask that hides nothing, and that only the CPU's kernel takes."
    STOPPED = "Stop on JSEP, unless the result must run there."
    JOINED_HEADS = "Give keys and values to the kernel with their heads joined."
    SCORES_OUTPUT = "Ask for the scores as an output, which rules out the flash kernel."
    FULL_BIAS = "Broadcast the attention bias to every batch entry, head and query."
    BIAS_ROWS = "Broadcast the attention bias to every query."
    RAISED_MASK = "Shrink the mask in its last two bits."
    SCALED_QUERY = "Multiply the query by the scale beforehand."
    WIDER_VALUES = "Pad each head of the values, which rules out the flash kernel."
    SPARE_QUERY = "Add a last query, and drop its result."
    EMPTY_PAST = "Give it a past of no tokens."
    SEPARATE_ROTARY = "Apply the rotary embedding beforehand."
    IDLE_SINK = "Add a sink of minus infinity, which rules out the flash kernel."
    NEWER_ATTRIBUTE = "State an attribute with which the releases that are wrong do not load it."
    ZERO_BETA = "Add a beta of zeros."
    VIEW_BETWEEN = "Put a view before the norm, so that the runtime does not fuse it."
    RESTATED = "Restate it as MultiHeadAttention."

    # The same operator, asked in another way.
    PRECOMPUTED = "Work out the result beforehand, since the input has no elements."
    SPELT_OUT = "Say the same with other attributes or arguments."
    SHIFTED = "Subtract each row's greatest number beforehand."
    ONE_TYPE = "Cast the operands to one type."
    FULL_OPERANDS = "Broadcast the operands beforehand."
    EQUAL_RANKS = "Give each operand as many axes as the result has."
    ANOTHER_AXIS = "Add an axis of length 1."
    FLATTENED = "Flatten the axes that it spans."
    SEPARATE_BIAS = "Add the bias afterwards."
    SMALLER_BLOCKS = "Quantize in blocks of 32, by repeating the scales."
    WHOLE_BLOCKS = "Pad the input to whole blocks."
    AS_BYTES = "Store the table as bytes, which only the CPU takes."
    MORE_COLUMNS = "Pad the weights to a multiple of 4 columns."
    BIAS_IN_WEIGHTS = "Make the bias one more column of the weights."
    EXPLICIT_PADDING = "State the padding that `auto_pad` amounts to."
    SEPARATE_PADDING = "Pad the image beforehand."
    SEPARATE_CROPPING = "Crop it beforehand."
    FLOOR_MODE = "Pad the ends, so that rounding down gives the same windows."
    CROPPED = "Compute the whole result, and crop it."
    DILATED = "Dilate a kernel of one element, which changes nothing but the shader."
    MORE_CHANNELS = "Pad the input channels to a multiple of 4."
    WIDER_GROUPS = "Pad each group's output channels to a multiple of 4."
    CHAIN_IN_FP32 = "Compute from the squares on in fp32."
    IN_FP32 = "Compute it in fp32."
    IN_STAGES = "Handle a few tensors at a time."
    IN_PIECES = "Handle a part of the batch at a time."
    ONE_MORE_ROW = "Pad each axis that may be empty, and drop that part of the result."

    # Other operators.
    GATHERED = "Gather the same elements by their indices."
    AXIS_BY_AXIS = "Resize each axis with a table that the CPU's kernel made."
    FORMULA = "Compute it with simpler operators."
    FEWER_AXES = "Add up convolutions over one axis less."
    AS_CONV = "Compute it with a plain convolution."
    STEP_BY_STEP = "Spell out each step, if their number is fixed."
    ON_CPU = "Give it a type that only the CPU takes."


FP16_STATISTICS = "fp16-statistics"
"""A weakness of several kernels that a norm which is spelt out in fp16 has as well."""
APPROXIMATION = "approximation"
"""The weakness of a kernel that computes Gelu where its approximation is asked for."""
SOFTMAX_FLOOR = float(np.float32(-3.402823e38))
"""Where old kernels start their search for a row's greatest number. fp32 has two lower ones."""
EMPTY = "empty-input"
"""The weakness of kernels that fail on a tensor without elements."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """What every device of a provider allows."""

    binding_bytes: int | None = None
    """The largest tensor that a kernel can take whole."""
    buffers: int | None = None
    """The most tensors that one kernel can read and write."""
    longest_axis: int | None = None


class Device(NamedTuple):
    """What a condition may ask, besides its node."""

    facts: Facts
    limits: Limits
    adapter: str
    graph_capture: bool


Verdict = bool | Answer | list[Bound]
Condition = Callable[[Site, Device], Verdict]
"""One that raises `Unknowable` has answered MAYBE. Any other exception is a bug."""


@dataclasses.dataclass(frozen=True, eq=False)
class Hazard:
    name: str
    ops: Collection[str]
    effect: str
    applies: Condition
    error: str | None = None
    """A pattern in the message with which the kernel stops. None if it gives wrong values."""
    releases: Span = dataclasses.field(default_factory=Span)
    ways: tuple[Way, ...] = ()
    rare: bool = False
    """It needs an unusual input, so a model's own node that only may have it is left alone."""
    costly: bool = False
    """Avoiding it costs over 5%, so a model's own node is repaired only for a runtime that must
    run the result. Elsewhere a new node may have it too, unless it is silent."""
    on_load: bool = False
    """It is in a fusion that the runtime makes when it loads a model, whoever wrote that."""
    weakness: str = ""
    """A name that it shares with other hazards: a node that has one may become one with another."""

    @property
    def silent(self) -> bool:
        return self.error is None

    @property
    def kind(self) -> str:
        return self.weakness or self.name


class Catalogue(list[Hazard]):
    """A provider's hazards. Each takes its condition's name, and its docstring as the effect."""

    def __call__(
        self,
        *ops: str,
        name: str | None = None,
        error: str | None = None,
        since: str | None = None,
        until: str | None = None,
        ways: tuple[Way, ...] = (),
        rare: bool = False,
        costly: bool = False,
        on_load: bool = False,
        weakness: str = "",
    ) -> Callable[[Condition], Condition]:
        def enter(condition: Condition) -> Condition:
            title = name or condition.__name__.strip("_").replace("_", "-")
            effect = " ".join((inspect.getdoc(condition) or "").split())
            traits = Span(since, until), ways, rare, costly, on_load, weakness
            self.append(Hazard(title, frozenset(ops), effect, condition, error, *traits))
            return condition

        return enter


def fused(name: str) -> str:
    return f"{MICROSOFT}.{name}"


def exceeds(site: Site, size: Dim, most: Dim) -> Answer:
    if site.sizes.at_most(size, most):
        return Answer.NO
    return Answer.YES if site.sizes.at_most(most + 1, size) else Answer.MAYBE


def differs(site: Site, a: Dim, b: Dim) -> Answer:
    return max(exceeds(site, a, b), exceeds(site, b, a))


def equals(site: Site, a: Dim, b: Dim) -> Answer:
    return Answer(Answer.YES - differs(site, a, b))


def all_of(*answers: Answer | bool) -> Answer:
    return min(map(answer, answers))


def any_of(*answers: Answer | bool) -> Answer:
    return max(map(answer, answers), default=Answer.NO)


def answer(verdict: Answer | bool) -> Answer:
    if isinstance(verdict, Answer):
        return verdict
    return Answer.YES if verdict else Answer.NO


def has_elements(site: Site, violation: str, *lengths: Dim) -> list[Bound]:
    return [Bound(1 - site.sizes.minimum(dims.product(lengths), 1), 0, violation)]


def fits_binding(site: Site, on: Device, what: str, *lengths: Dim) -> list[Bound]:
    """Bound a tensor that has the type of the node's first input."""
    if on.limits.binding_bytes is None:
        return []
    violation = f"{what} over {on.limits.binding_bytes >> 20} MiB; --binding-limit raises that"
    most = int(on.limits.binding_bytes // site.dtype().itemsize)
    return [Bound(dims.product(lengths), most, violation)]
