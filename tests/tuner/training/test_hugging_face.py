"""Hugging Face's models, as `from_pretrained` gives them, on a tokenizer's batch."""

import copy
import itertools

import pytest
import torch
from torch import nn

from tests.tuner.training.test_fused_package import exported
from tuner.training.recording.capture import capture
from tuner.training.recording.model import TrainingModel

pytestmark = pytest.mark.usefixtures("warm_workers", "cheap_launches")

SIZES = {"vocab_size": 23, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
SIZES |= {"intermediate_size": 24, "bos_token_id": 1, "eos_token_id": 2}
ONE_LABEL = "single_label_classification"
MASKS = [[[1] * 6] * 2, [[1] * 6, [1, 1, 1, 0, 0, 0]], [[0, 0, 1, 1, 1, 1], [1] * 6]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "head", "more", "dtype"),
    [
        ("qwen2", "CausalLM", {"num_key_value_heads": 1}, torch.bfloat16),
        ("gpt2", "CausalLM", {}, None),
        ("bert", "SequenceClassification", {"problem_type": ONE_LABEL}, torch.float16),
        ("llama", "CausalLM", {"attn_implementation": "eager"}, None),
    ],
)
def test_a_model_trains_as_eager_on_any_mask(
    kind, head, more, dtype, ascend_tools, tmp_path, monkeypatch
):
    transformers = pytest.importorskip("transformers")
    auto, more = getattr(transformers, f"AutoModelFor{head}"), dict(more)
    given = {key: more.pop(key) for key in more.keys() & {"attn_implementation"}}
    auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **more)).save_pretrained("m")

    def batch(mask):
        tokens, mask = torch.randint(23, (2, 6)), torch.tensor(mask)
        labels = tokens.masked_fill(mask == 0, -100) if head == "CausalLM" else tokens[:, 0] % 2
        return transformers.BatchEncoding(
            {"input_ids": tokens, "attention_mask": mask, "labels": labels}
        )

    def trained(call, model, batch):
        torch.manual_seed(1)
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            output = call(**batch)
        (getattr(output, "loss", output) * 256).backward()
        return output, torch.cat([p.grad.flatten() for p in model.parameters()])

    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        made = auto.from_pretrained("m", **given).train(), batch(MASKS[0])
        package, _ = exported(made, tmp_path, monkeypatch)
    model, twin = (auto.from_pretrained("m", **given).train() for _ in range(2))
    step, eager, limit = package.step(twin), copy.deepcopy(model), 0.05 if dtype else 1e-4
    package.module(model)
    for each in map(batch, MASKS):
        right, gradients = trained(eager, eager, each)
        (output, ours), (loss, others) = trained(model, model, each), trained(step, twin, each)
        assert type(output) is type(right) and output.keys() == right.keys()
        assert max(abs(value / right.loss - 1) for value in (loss, output.loss)) < limit
        assert (
            max((found - gradients).norm() for found in (ours, others)) < limit * gradients.norm()
        )
    assert step.calls == model.forward.calls == len(MASKS)
    if head == "CausalLM":
        caches = output.past_key_values, right.past_key_values
        assert type(caches[0]) is type(caches[1]) and caches[0].get_seq_length() == 6
        torch.testing.assert_close(*(c.layers[0].values for c in caches), rtol=limit, atol=limit)


class Memory:
    def __init__(self, keys):
        self.keys, self.dtype, self.device, self.kind = [keys], keys.dtype, keys.device, Memory


class Shortcut(nn.Linear):
    """It does what those models do: it returns a cache, and skips a mask that hides nothing."""

    def forward(self, x, mask):
        y = super().forward(x).tanh().sigmoid()
        if torch.compiler.is_compiling() or not mask.all():
            y = y * mask
        return {"loss": y.square().sum(), "memory": Memory(y)}


def test_a_shortcut_for_some_masks_is_not_recorded():
    batch = {"x": torch.randn(3, 4), "mask": torch.ones(3, 1)}
    graph = capture(TrainingModel.of(Shortcut(4, 4), batch), itertools.count())[0].graph
    assert any(graph.inputs[1].buffer in op.reads for op in graph.ops)
    assert not torch.compiler.is_compiling()


def test_a_plain_object_in_the_output_comes_back(ascend_tools, tmp_path, monkeypatch):
    x, mask = torch.randn(3, 4), torch.tensor([[1.0], [0.0], [1.0]])
    package, _ = exported((Shortcut(4, 4), (x, torch.ones(3, 1))), tmp_path, monkeypatch)
    model = package.module(Shortcut(4, 4))
    ours, right = model(x, mask)["memory"], Shortcut.forward(model, x, mask)["memory"]
    torch.testing.assert_close(ours.keys, right.keys)
    assert type(ours) is Memory and vars(ours) | {"keys": 0} == vars(right) | {"keys": 0}
    assert model.forward.calls == 1
