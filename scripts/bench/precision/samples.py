"""Real inputs: crops of scikit-learn's two photographs, and sentences from our docs."""

import re
from pathlib import Path

import numpy as np
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from nltsp.runtime.arrays import Array

_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_SIDE = 224
_TEXT = Path(__file__).parents[3] / "docs" / "architecture.md"


def images(count: int, seed: int) -> list[list[Array]]:
    """The inputs of `count` calls, each one image as ImageNet's networks take it."""
    rng, photos, found = np.random.default_rng(seed), load_sample_images().images, []
    for at in range(count):
        photo = photos[at % len(photos)]
        side = int(rng.integers(_SIDE // 2, min(photo.shape[:2])))
        top, left = (int(rng.integers(extent - side + 1)) for extent in photo.shape[:2])
        crop = Image.fromarray(photo[top : top + side, left : left + side]).resize((_SIDE, _SIDE))
        pixels = (np.asarray(crop) / 255 - _MEAN) / _DEVIATION
        found.append([np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)])
    return found


def sentences(count: int, arrays: int, length: int | None = None) -> list[list[Array]]:
    """The inputs of `count` calls: the first `arrays` of a text's tokens, mask and types."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    texts = re.findall(r"[A-Z][a-z ,'\n]{40,}\.", _TEXT.read_text())[:count]
    padding = {"padding": "max_length", "max_length": length} if length else {}
    each = [tokenizer(text, return_tensors="np", **padding) for text in texts]
    names = ("input_ids", "attention_mask", "token_type_ids")[:arrays]
    return [[tokens[name].astype(np.int64) for name in names] for tokens in each]
