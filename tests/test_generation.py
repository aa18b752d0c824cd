"""A decoder's form for one token, `--assume no-padding`, `--last-token` and captured decoding."""

import models
import numpy as np
import onnx
import pytest
from decoding import decode_in_place
from helpers import assert_close, assert_same, command, feeds_for, run, saved

import fusions
from fusions import testing
from fusions.errors import RunError
from fusions.providers.names import CPU, WEBGPU
from fusions.runtime import trace
from fusions.runtime.feeds import Sizes
from fusions.runtime.runner import Setup

STEP = Sizes(1, 1, 9, padded=False)
UNPADDED = [STEP, *(Sizes(*each, padded=False) for each in ((1, 40, 3), (3, 8, 0), (2, 1, 5)))]
FLASH = {"adapter": "nvidia", "runtime": "onnxruntime@1.32"}


@pytest.fixture(scope="module")
def deep():
    return models.deep_decoder()


@pytest.fixture(scope="module")
def branched(deep):
    return fusions.optimize(deep, "webgpu")


def executed(child, model, feed, folder):
    return trace.execution(child, saved(model, folder / "m.onnx"), Setup(WEBGPU), feed).ops


def test_a_deep_decoder_has_two_forms_that_share_their_weights(deep, branched):
    layers = models.DEEP
    testing.assert_op_counts(branched, If=1, GroupQueryAttention=layers, MultiHeadAttention=layers)
    testing.assert_no_fallback(branched)
    assert (branched.report.after.uploads, branched.report.after.readbacks) == (1, 0)
    stored = [sum(len(t.raw_data) for t in m.graph.initializer) for m in (branched.model, deep)]
    assert stored[0] < stored[1] + 1024
    again = fusions.optimize(branched.model, "webgpu")
    assert again.model.SerializeToString() == branched.model.SerializeToString()


@pytest.mark.parametrize("options", [{"ep": "js"}, {"ep": "cpu"}, {"skip": ["DecodeBranching"]}])
def test_one_form_where_two_gain_nothing(options, deep):
    testing.assert_op_counts(fusions.optimize(deep, **{"ep": "webgpu", **options}), If=0)


def test_only_one_unpadded_token_takes_the_short_form(deep, branched, webgpu, tmp_path):
    step, batch, prompt = feeds_for(deep, [STEP, Sizes(2, 1, 9, padded=False), Sizes(1, 2, 9)])
    elsewhere = step | {"position_ids": np.array([[700]])}
    hidden, doubled, shared = (
        step | {"attention_mask": np.array([mask])} for mask in ([0] + [1] * 9, [2] * 10, [1])
    )
    short, general = [step, elsewhere], [batch, prompt, hidden, doubled, shared]
    for provider in (CPU, WEBGPU):
        assert_same(webgpu, deep, branched.model, provider, short + general)
    for feed in (*short, *general):
        ops = executed(webgpu, branched.model, feed, tmp_path)
        is_short = any(feed is each for each in short)
        assert (ops["GroupQueryAttention"], ops["RotaryEmbedding"] == 0) == (
            (models.DEEP, True) if is_short else (0, False)
        )


def test_a_converted_decoder_has_both_forms(deep, webgpu):
    result = fusions.optimize(deep, "webgpu", dtype="fp16", verify=feeds_for(deep, UNPADDED[:2]))
    testing.assert_op_counts(result, If=1, GroupQueryAttention=models.DEEP, Split=models.DEEP + 2)
    assert result.report.conversion.costs[0].kl < 1e-3


@pytest.mark.parametrize("options", [{}, FLASH], ids=["any", "nvidia"])
def test_without_padding_attention_takes_rotary_inside(options, webgpu):
    model = models.decoder()
    result = fusions.optimize(model, "webgpu", assume="no-padding", **options)
    testing.assert_op_counts(result, GroupQueryAttention=2, RotaryEmbedding=0, Where=0, Split=0)
    assert result.report.after.readbacks == 0
    feeds = feeds_for(model, UNPADDED)
    assert_same(webgpu, model, result.model, CPU, feeds)
    # This adapter may have the flash kernel's fault, which begins at 32 tokens.
    assert_same(webgpu, model, result.model, WEBGPU, feeds[2:] if options else feeds)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"attention_mask": [[0] + [1] * 9]}, "attention_mask is not all ones"),
        ({"attention_mask": [[1] * 9 + [2]]}, "attention_mask is not all ones"),
        ({"position_ids": [[8]]}, "position_ids do not count on from the cache"),
        ({"attention_mask": [[1] * 11], "position_ids": [[10]]}, "the mask is longer than"),
    ],
)
def test_the_assumption_is_checked(changed, message, child):
    result = fusions.optimize(models.decoder(), "webgpu", assume="no-padding").model
    (feed,) = feeds_for(models.decoder(), [STEP])
    with pytest.raises(RunError, match=message):
        run(child, result, [feed | {name: np.array(each) for name, each in changed.items()}])


def test_an_unpadded_encoder_has_no_mask(webgpu):
    result = fusions.optimize(models.encoder(), "webgpu", assume=["no-padding"], verify=True)
    attentions = [node for node in result.model.graph.node if node.op_type.endswith("Attention")]
    assert [len(node.input) for node in attentions] == [4, 4]


def steps_of(model, child, tokens, prompt):
    """Return the original's logits for a prompt, and then for each further token."""
    (feed,) = feeds_for(model, [Sizes(1, len(tokens), 0, padded=False)])
    (whole,) = run(child, model, [feed | {"input_ids": np.array([tokens])}])
    return whole["logits"][:, prompt - 1 :]


@pytest.mark.parametrize("layers", [2, models.DEEP])
@pytest.mark.parametrize("provider", [CPU, WEBGPU])
def test_the_cache_can_be_bound_in_place(layers, provider, webgpu):
    model, tokens = models.decoder(layers), [3, 1, 4, 1, 5, 9, 2, 6]
    result = fusions.optimize(model, "webgpu", assume="no-padding", last_token=True)
    assert any("in place" in note for note in result.report.notes)
    encoded = result.model.SerializeToString()
    got = webgpu(decode_in_place, encoded, Setup(provider), tokens, 4, 16)
    assert_close([{"logits": steps_of(model, webgpu, tokens, 4)}], [{"logits": got}], 1e-4)


CAPTURED = {"assume": "no-padding", "graph_capture": True}
FIXED = {"batch": 1, "sequence": 1, "past": 16}


def test_one_captured_step_serves_every_position(webgpu):
    model, tokens = models.decoder(), [3, 1, 4, 1, 5, 9, 2, 6]
    encoded = fusions.optimize(model, "webgpu", dims=FIXED, **CAPTURED).model.SerializeToString()
    got = webgpu(decode_in_place, encoded, Setup(WEBGPU, graph_capture=True), tokens, 1, 16)
    assert_close([{"logits": steps_of(model, webgpu, tokens, 1)}], [{"logits": got}], 1e-4)


def test_decoding_is_not_captured_if_more_depends_on_the_caches_length():
    model = models.decoder()
    model.graph.node.append(onnx.helper.make_node("Cast", ["all"], ["length"], to=1))
    model.graph.output.append(onnx.helper.make_tensor_value_info("length", 1, []))
    with pytest.raises(fusions.OptionError, match="only GroupQueryAttention may depend"):
        fusions.optimize(model, "webgpu", dims=FIXED, **CAPTURED)
    with pytest.raises(fusions.OptionError, match="--dim past=N"):
        fusions.optimize(model, "webgpu", dims={"batch": 1, "sequence": 1}, **CAPTURED)
    with pytest.raises(fusions.OptionError, match="one new token"):
        fusions.optimize(model, "webgpu", dims={"batch": 1, "past": 16}, **CAPTURED)


@pytest.mark.parametrize("ep", [None, "cpu", "js", "webgpu"])
def test_last_token_is_picked_right_after_the_last_attention(ep, child):
    model = models.decoder()
    result = fusions.optimize(model, ep, last_token=True).model
    feeds = feeds_for(model)
    wanted = [each | {"logits": each["logits"][:, -1:]} for each in run(child, model, feeds)]
    assert_close(wanted, run(child, result, feeds), 1e-4)
    assert result.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    ops = [node.op_type for node in result.graph.node if not node.name.startswith("fusions.check")]
    assert ops[len(ops) - ops[::-1].index("Slice") :].count("MatMul") in (3, 4)


def test_the_command_verifies_both_flags_and_gives_a_folders_models_what_suits_them(tmp_path):
    (source := tmp_path / "in").mkdir()
    saved(models.decoder(), source / "decoder.onnx")
    saved(models.convolutional(), source / "vision.onnx")
    flags = "--ep=cpu", "--last-token", "--assume=no-padding", "--verify"
    done = command("optimize", source, tmp_path / "out", *flags)
    assert done.returncode == 0 and done.stdout.count("Verified") == 2, done.stderr
    assert fusions.verify(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last_token": True}, "needs an output 'logits'"),
        ({"assume": "no-padding"}, "needs an attention_mask"),
        ({"assume": "nopadding"}, "no-padding"),
    ],
)
def test_a_flag_that_does_not_suit_the_model_is_an_error(options, message):
    with pytest.raises(fusions.OptionError, match=message):
        fusions.optimize(models.convolutional(), "webgpu", **options)


def test_explain_names_the_flags_that_are_left(tmp_path):
    def flags(**options):
        hints = fusions.explain(models.decoder(), "webgpu", **options).hints
        return [hint.flags.split()[0].rstrip(",") for hint in hints]

    assert flags() == ["--last-token", "--assume", "--adapter", "--graph-capture"]
    assert flags(last_token=True, assume="no-padding", **FLASH) == ["--graph-capture"]
    shown = command("explain", saved(models.decoder(), tmp_path / "m.onnx")).stdout
    assert "gives up: padded batches" in shown
