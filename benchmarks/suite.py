"""The benchmark's models, fetched or exported once into a cache."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

from fusions.runtime.feeds import Sizes

CACHE = Path(os.environ.get("FUSIONS_CACHE", Path.home() / ".cache" / "fusions"))

ENCODE = Sizes(tokens=128, padded=False)
DECODE = Sizes(tokens=1, past=64, padded=False, named={"encoder_sequence_length": 1500})


@dataclasses.dataclass(frozen=True)
class Model:
    folder: str
    source: str
    task: str | None
    """What `optimum-cli` exports it for; None if the repository already holds ONNX."""
    file: str = "model.onnx"
    sizes: Sizes = ENCODE
    opset: int = 18
    transformers: tuple[str, int, int] = ("bert", 0, 0)
    """The model type, heads and width that ONNX Runtime's transformers optimizer must be told."""

    def fetch(self) -> Path:
        folder = CACHE / "exports" / self.folder
        if (folder / self.file).exists():
            return folder / self.file
        if self.task is None:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(self.source, self.file, local_dir=folder))
        command = [sys.executable, "-m", "optimum.exporters.onnx", "--model", self.source]
        command += ["--task", self.task, "--opset", str(self.opset), str(folder)]
        subprocess.run(command, check=True)
        return folder / self.file


_WHISPER = "whisper", "openai/whisper-tiny", "automatic-speech-recognition-with-past"
_GENERATION = "text-generation-with-past"

SUITE = {
    "minilm": Model(
        "minilm", "Xenova/all-MiniLM-L6-v2", None, "onnx/model.onnx", transformers=("bert", 12, 384)
    ),
    "distilbert": Model(
        "distilbert",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "text-classification",
        transformers=("bert", 12, 768),
    ),
    "vit14": Model(
        "vit14",
        "google/vit-base-patch16-224",
        "image-classification",
        opset=14,
        transformers=("vit", 12, 768),
    ),
    "dinov2": Model(
        "dinov2", "facebook/dinov2-small", "feature-extraction", transformers=("vit", 6, 384)
    ),
    "whisper-encoder": Model(*_WHISPER, "encoder_model.onnx", transformers=("bart", 6, 384)),
    "t5-encoder": Model(
        "t5",
        "google-t5/t5-small",
        "text2text-generation-with-past",
        "encoder_model.onnx",
        transformers=("t5", 8, 512),
    ),
    "whisper-decoder": Model(
        *_WHISPER, "decoder_with_past_model.onnx", DECODE, transformers=("bart", 6, 384)
    ),
    "distilgpt2": Model(
        "distilgpt2",
        "distilbert/distilgpt2",
        _GENERATION,
        sizes=DECODE,
        transformers=("gpt2", 12, 768),
    ),
    "smollm": Model(
        "smollm",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        _GENERATION,
        sizes=DECODE,
        transformers=("qwen3", 9, 576),
    ),
}


@dataclasses.dataclass(frozen=True)
class Converted(Model):
    """A model of the suite, after the converter in `peers.py` that `source` names."""

    task: str | None = None

    def fetch(self) -> Path:
        if not (path := CACHE / "exports" / self.folder / self.file).exists():
            script, original = Path(__file__).with_name("peers.py"), SUITE[self.folder].fetch()
            subprocess.run([sys.executable, script, self.source, original, path], check=True)
        return path


OTHERS = {
    "resnet50": Model("resnet50", "microsoft/resnet-50", "image-classification"),
    "wav2vec2": Model(
        "wav2vec2",
        "facebook/wav2vec2-base-960h",
        "automatic-speech-recognition",
        sizes=Sizes(tokens=80_000),
        transformers=("bert", 12, 768),
    ),
    "minilm-fp16": Converted("minilm", "fp16", file="fp16.onnx", transformers=("bert", 12, 384)),
    "minilm-q4f16": Converted("minilm", "q4f16", file="q4f16.onnx", transformers=("bert", 12, 384)),
    "mpnet": Model(
        "mpnet",
        "sentence-transformers/all-mpnet-base-v2",
        "feature-extraction",
        transformers=("bert", 12, 768),
    ),
}
"""Models outside the suite, for which nothing was tuned."""


@dataclasses.dataclass(frozen=True)
class Seeded(Model):
    """One of `architectures.py`, at full size."""

    source: str = ""
    task: str | None = None

    def fetch(self) -> Path:
        if not (path := CACHE / "exports" / self.folder / self.file).exists():
            script = Path(__file__).with_name("architectures.py")
            subprocess.run(
                [sys.executable, script, path.parents[1], "full", self.folder], check=True
            )
        return path


ARCHITECTURES = {
    "unet": Seeded("unet", sizes=Sizes(), transformers=("unet", 0, 0)),
    "sam-decoder": Seeded("sam-decoder", sizes=Sizes(), transformers=("sam2", 0, 0)),
    "yolo": Seeded("yolo", sizes=Sizes()),
    "modernbert": Seeded("modernbert", transformers=("bert", 12, 768)),
    "gemma3": Seeded("gemma3", sizes=DECODE, transformers=("qwen3", 4, 640)),
}

MODELS = SUITE | OTHERS | ARCHITECTURES


def result_path(name: str, tool: str) -> Path:
    return CACHE / "results" / name / f"{tool}.onnx"
