"""The models, each as an ONNX file with a `.npz` file of real inputs beside it.

A model that is published as ONNX is taken as it is. The others go through PyTorch's exporter.
"""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_image

from nltsp.runtime.onnx_runtime import options_for, session_of

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ, ænd ðˈɛn ɹˈʌnz ɐwˈeɪ."  # noqa: RUF001
_TEXT = (
    "The harbour froze early that winter, and the ferries stayed in port until March. People "
    "walked to the islands instead, pulling their groceries behind them on sledges, and the "
    "school moved its lessons to the afternoon so that nobody had to cross the ice in the dark."
)
_SPEECH_HZ = 16_000

Feeds = Mapping[str, Any]


class _Outputs(torch.nn.Module):
    """A model that takes its inputs in order, and gives these of its outputs."""

    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self._inputs, self._outputs = model, inputs, outputs

    def forward(self, *inputs: torch.Tensor) -> Any:
        results = self.model(**dict(zip(self._inputs, inputs, strict=True)))
        return tuple(results[name] for name in self._outputs)


def _exported(
    path: Path, model: Any, feeds: Feeds, *outputs: str, varies: int | None = None
) -> Feeds:
    """Export the model. Any axis that `varies` is symbolic in all the inputs."""
    names, tensors = [*feeds], tuple(torch.as_tensor(x) for x in feeds.values())
    shapes = None if varies is None else (({varies: "length"},) * len(names),)
    module = _Outputs(model, names, [*outputs]).eval()
    options = {"input_names": names, "output_names": outputs, "dynamic_shapes": shapes}
    torch.onnx.export(module, tensors, path, verbose=False, **options)  # type: ignore[arg-type]
    return feeds


def _voice_feeds() -> Feeds:
    """With no noise, so that two runs can be compared."""
    settings = Path(hf_hub_download("rhasspy/piper-voices", f"{_VOICE}.json"))
    numbers = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]
    ids = [n for sign in f"^{_PHONEMES}" for n in (*numbers[sign], *numbers["_"])] + numbers["$"]
    lengths, scales = np.array([len(ids)]), np.array([0, 1, 0], np.float32)
    return {"input": np.array([ids]), "input_lengths": lengths, "scales": scales}


@cache
def _speech() -> Any:
    """About five seconds of the voice."""
    voice = session_of(Path(hf_hub_download("rhasspy/piper-voices", _VOICE)), options_for(0))
    sound = voice.run(None, _voice_feeds())[0].ravel()
    return resample_poly(sound, _SPEECH_HZ, 22_050).astype(np.float32)


def _photo(side: int) -> Any:
    photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 255
    return ((torch.nn.functional.interpolate(photo, side, mode="area") - 0.45) / 0.225).contiguous()


def _tokens(name: str, *keys: str) -> Feeds:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(_TEXT, return_tensors="np")
    return {key: tokens[key] for key in keys}


def _piper(path: Path) -> Feeds:
    shutil.copy(hf_hub_download("rhasspy/piper-voices", _VOICE), path)
    return _voice_feeds()


def _minilm(path: Path) -> Feeds:
    shutil.copy(hf_hub_download(name := "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return _tokens(name, "input_ids", "attention_mask", "token_type_ids")


def _whisper(path: Path) -> Feeds:
    model = transformers.AutoModel.from_pretrained(name := "openai/whisper-tiny")
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    feeds = dict(features(_speech(), sampling_rate=_SPEECH_HZ, return_tensors="np"))
    return _exported(path, model.encoder, feeds, "last_hidden_state")


def _wav2vec2(path: Path) -> Feeds:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    sound = (_speech() - _speech().mean()) / _speech().std()
    return _exported(path, model, {"input_values": sound[None]}, "logits", varies=1)


def _t5(path: Path) -> Feeds:
    """The encoder and the decoder, on a text and its own start."""
    kind = transformers.AutoModelForSeq2SeqLM
    # PyTorch's exporter fails on its default attention.
    settings = {"use_cache": False, "attn_implementation": "eager"}
    model = kind.from_pretrained(name := "google-t5/t5-small", **settings)
    feeds = {**_tokens(name, "input_ids", "attention_mask")}
    feeds["decoder_input_ids"] = np.roll(feeds["input_ids"], 1)
    return _exported(path, model, feeds, "logits", varies=1)


def _of_text(kind: Any, name: str, path: Path) -> Feeds:
    model, feeds = kind.from_pretrained(name), _tokens(name, "input_ids", "attention_mask")
    model.config.use_cache = False
    return _exported(path, model, feeds, "logits", varies=1)


def _of_a_photo(kind: Any, name: str, output: str, path: Path) -> Feeds:
    return _exported(path, kind.from_pretrained(name), {"pixel_values": _photo(224)}, output)


def _from_timm(key: str) -> str:
    """transformers' name for a weight of timm's ResNet-50, which may not be importable."""
    kinds = {"conv": "convolution", "bn": "normalization"}
    key = re.sub(r"downsample\.(\d)", lambda m: f"shortcut.{[*kinds.values()][int(m[1])]}", key)
    key = re.sub(r"^(conv|bn)1", lambda m: f"embedder.embedder.{kinds[m[1]]}", key)
    key = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{kinds[m[1]]}", key)
    return re.sub(r"^layer(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers", key)


def _detr(path: Path) -> Feeds:
    """With the choice of the best ten boxes, as a detector is deployed."""
    name, backbone = "facebook/detr-resnet-50", transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    model, loading = transformers.DetrForObjectDetection.from_pretrained(
        name, config=config, output_loading_info=True
    )
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    prefix = "model.backbone.conv_encoder.model."
    own = {_from_timm(k.removeprefix(prefix)): x for k, x in weights.items() if prefix in k}
    model.model.backbone.model.load_state_dict(own)
    assert all("backbone" in key for key in loading["missing_keys"])

    def detect(pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        found = model(pixel_values)
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        best, places = scores.topk(10)
        return {"scores": best, "labels": labels[places], "boxes": found.pred_boxes[0, places]}

    (whole := torch.nn.Module()).forward, whole.inner = detect, model
    return _exported(path, whole, {"pixel_values": _photo(480)}, "scores", "labels", "boxes")


_Image = transformers.AutoModelForImageClassification
MODELS: dict[str, Callable[[Path], Feeds]] = {
    "whisper": _whisper,
    "dinov2": partial(
        _of_a_photo, transformers.AutoModel, "facebook/dinov2-small", "pooler_output"
    ),
    "piper": _piper,
    "t5": _t5,
    "wav2vec2": _wav2vec2,
    "detr": _detr,
    "minilm": _minilm,
    "resnet50": partial(_of_a_photo, _Image, "microsoft/resnet-50", "logits"),
    "vit": partial(_of_a_photo, _Image, "google/vit-base-patch16-224", "logits"),
    "distilgpt2": partial(_of_text, transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "ner": partial(_of_text, transformers.AutoModelForTokenClassification, "dslim/bert-base-NER"),
}


def files_of(name: str, export: Callable[[Path], Feeds], folder: Path) -> tuple[Path, Path]:
    """The model's file and that of its inputs, which are made once."""
    path, inputs = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not inputs.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(inputs, **{key: np.asarray(x) for key, x in export(path).items()})  # type: ignore[arg-type]
    return path, inputs
