"""Today's architectures with seeded weights: `architectures.py FOLDER small|full [NAME...]`.

`small` has the idioms of the real export in a file of about a megabyte, for the tests. `full` has
the sizes of the published model, for timing. Nothing is downloaded.
"""

import dataclasses
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers


@dataclasses.dataclass
class Architecture:
    make: Callable[..., torch.nn.Module]
    export: Callable[[torch.nn.Module, Path], None]
    small: dict
    full: dict = dataclasses.field(default_factory=dict)
    half: bool = False

    def write(self, size, path):
        torch.manual_seed(0)
        model = self.make(**self.full | (self.small if size == "small" else {})).eval()
        for each in model.parameters():  # Fresh biases are 0 and scales 1, which would fold away.
            each.data += torch.randn_like(each) * (0.1 if each.ndim < 2 else 0.02)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.export(model.half() if self.half else model, path)


def _transformers(name):
    kind = getattr(transformers, name)
    return lambda **config: kind(kind.config_class(**config))


def _unet(**config):
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(**config)


def _yolo(cfg="yolo11n.yaml"):
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(cfg, verbose=False)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    return model


def _optimum(task, file="model.onnx"):
    def export(model, path):
        from optimum.exporters.onnx import onnx_export_from_model

        with tempfile.TemporaryDirectory() as folder:
            onnx_export_from_model(model, folder, task=task, do_validation=False)
            shutil.move(Path(folder, file), path)

    return export


def _traced(examples, results=lambda output: output[0], **options):
    """`examples(model)` gives each input by its keyword. Only the batch is dynamic."""

    def export(model, path):
        given = examples(model)

        class Positional(torch.nn.Module):
            def forward(self, *arguments):
                return results(self.inner(**dict(zip(given, arguments))))

        (wrapper := Positional().eval()).inner = model
        settings = {"dynamo": False, "opset_version": 17, **options}
        if settings["dynamo"]:
            settings["dynamic_shapes"] = (tuple({0: "batch"} for _ in given),)
        else:
            settings["dynamic_axes"] = {name: {0: "batch"} for name in given}
        arguments = tuple(given.values())
        torch.onnx.export(
            wrapper, arguments, path, input_names=list(given), external_data=False, **settings
        )

    return export


def _image(model):
    side = model.config.image_size
    return {"pixel_values": torch.randn(2, 3, side, side, dtype=model.dtype)}


def _prompts(model):
    config = model.config.prompt_encoder_config
    side = config.image_embedding_size
    return {
        "image_embeddings": torch.randn(2, config.hidden_size, side, side),
        "input_points": torch.rand(2, 1, 2, 2) * config.image_size,
        "input_labels": torch.ones(2, 1, 2, dtype=torch.long),
    }


def _latents(model):
    side = model.config.sample_size
    return {
        "sample": torch.randn(2, 4, side, side),
        "timestep": torch.ones(2),
        "encoder_hidden_states": torch.randn(2, 77, model.config.cross_attention_dim),
    }


_LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_BLOCKS = _LAYERS | {"intermediate_size": 96}
_TEXT = _BLOCKS | {"vocab_size": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 512}
_GENERATE, _ENCODE = _optimum("text-generation-with-past"), _optimum("feature-extraction")
_SIDE = {"image_size": 64}

ARCHITECTURES = {
    "gemma3": Architecture(  # Gemma 3 270M.
        _transformers("Gemma3ForCausalLM"),
        _GENERATE,
        _DECODER | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
        {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18}
        | {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512},
    ),
    "qwen3-fp16": Architecture(_transformers("Qwen3ForCausalLM"), _GENERATE, _DECODER, half=True),
    "bloom": Architecture(_transformers("BloomForCausalLM"), _GENERATE, _TEXT),
    "modernbert": Architecture(
        _transformers("ModernBertModel"),
        _ENCODE,
        _TEXT | {"local_attention": 12, "global_attn_every_n_layers": 2},
        {"reference_compile": False},
    ),
    "roberta-fp16": Architecture(_transformers("RobertaModel"), _ENCODE, _TEXT, half=True),
    "clip-dynamo": Architecture(
        _transformers("CLIPVisionModel"),
        _traced(_image, dynamo=True, opset_version=20),
        _BLOCKS | _SIDE | {"patch_size": 16},
    ),
    "swin": Architecture(
        _transformers("SwinModel"),
        _traced(_image),
        _SIDE | {"embed_dim": 32, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
    ),
    "sam-decoder": Architecture(
        _transformers("SamModel"),
        _traced(_prompts, lambda output: output[:2]),
        {
            "vision_config": _LAYERS | _SIDE | {"output_channels": 64, "num_pos_feats": 32},
            "prompt_encoder_config": _SIDE | {"hidden_size": 64},
            "mask_decoder_config": _LAYERS | {"mlp_dim": 96},
        },
    ),
    "unet": Architecture(  # Stable Diffusion 1.5 with three levels of one block, as in tiny-sd.
        _unet,
        _traced(_latents),
        {"block_out_channels": (32, 32, 64), "norm_num_groups": 8, "sample_size": 8}
        | {"cross_attention_dim": 32, "attention_head_dim": 2},
        {"block_out_channels": (320, 640, 1280), "layers_per_block": 1, "sample_size": 64}
        | {"down_block_types": ["CrossAttnDownBlock2D"] * 3, "mid_block_type": None}
        | {"up_block_types": ["CrossAttnUpBlock2D"] * 3, "cross_attention_dim": 768},
    ),
    "yolo": Architecture(  # YOLO11n.
        _yolo, _traced(lambda _: {"x": torch.rand(2, 3, 640, 640)}, lambda output: output), {}
    ),
}

if __name__ == "__main__":
    folder, size, *names = sys.argv[1:]
    for name in names or ARCHITECTURES:
        ARCHITECTURES[name].write(size, Path(folder, name, "model.onnx"))
