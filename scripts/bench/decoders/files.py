"""The language models, each as onnxruntime-genai's file and as llama.cpp's, in 4 bits."""

import json
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import torch
import transformers

from nltsp.cpus import available_cpus

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = ("smollm2", "llama1b")
# The layers of Llama 3.2 1B, with SmolLM2's tokens.
_BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}


def _run(*words: str | Path) -> None:
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _source(name: str, folder: Path) -> Path:
    if name == MODELS[0]:
        return Path(
            huggingface_hub.snapshot_download(
                SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"]
            )
        )
    if not (path := folder / f"{name}-weights").exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(
            SMOLLM2, initializer_range=0.02, **_BILLION
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
        transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(path)
    return path


def onnx_folder(name: str, folder: Path) -> Path:
    """The builder's folder, with all its defaults but the count of threads."""
    if not (settings := folder / name / "genai_config.json").exists():
        builder = sys.executable, "-m", "onnxruntime_genai.models.builder", "-c", folder / "cache"
        _run(*builder, "-i", _source(name, folder), "-o", folder / name, "-p", "int4", "-e", "cpu")
    config = json.loads(settings.read_bytes())
    config["model"]["decoder"]["session_options"]["intra_op_num_threads"] = available_cpus()
    settings.write_text(json.dumps(config))
    return settings.parent


def gguf_file(name: str, folder: Path, llama_cpp: Path) -> Path:
    """All weights are in Q4_0, which is as small as the other file and llama.cpp's fastest type."""
    if not (path := folder / f"{name}.gguf").exists():
        wide, script = path.with_suffix(".f16"), llama_cpp / "convert_hf_to_gguf.py"
        _run(sys.executable, script, _source(name, folder), "--outfile", wide, "--outtype", "f16")
        _run(llama_cpp / "build/bin/llama-quantize", "--pure", wide, path, "Q4_0")
        wide.unlink()
    return path
