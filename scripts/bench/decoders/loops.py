"""A decoder's greedy loop on each runtime. Each runs in a worker of its own."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nltsp.cpus import available_cpus
from nltsp.runtime.arrays import Array

STEPS = 32
OURS, GENAI, RUNTIME = "ours", "onnxruntime-genai", "ONNX Runtime"
# Takes the next tokens of a sequence, and gives their logits.
Step = Callable[[Sequence[int]], Array]


class DecoderLoop:
    """`folder` is the builder's, and `out` has our network."""

    def __init__(self, which: str, folder: Path, out: Path) -> None:
        import tuner

        self._which, self._model = which, tuner.load(out)
        self._names = [*self._model.inputs]
        shapes = [shape for _, shape in self._model.inputs.values()][2:]
        self._empty = [np.empty((1, int(heads), 0, int(d)), "f4") for _, heads, _, d in shapes]
        self._run: Any = self._model
        if which == GENAI:
            import onnxruntime_genai

            self._genai, self._run = onnxruntime_genai, onnxruntime_genai.Model(str(folder))
        elif which == RUNTIME:
            from tuner.importers.onnx.evaluators import session

            own = session(folder / "model.onnx", available_cpus())
            self._run = lambda *inputs: own.run(None, dict(zip(self._names, inputs, strict=True)))

    def _sequence(self) -> Step:
        cache, count = self._empty, 0

        def step(tokens: Sequence[int]) -> Array:
            nonlocal cache, count
            count += len(tokens)
            logits, *cache = self._run(np.array([tokens]), np.ones((1, count), np.int64), *cache)
            return np.asarray(logits[0])

        return step

    def rates(self, prompt: list[int]) -> tuple[float, float]:
        """Tokens a second on the prompt, up to the first new token, and on those after that."""
        if self._which == GENAI:
            options, length = self._genai.GeneratorParams(self._run), len(prompt) + STEPS + 2
            options.set_search_options(max_length=length, min_length=length, do_sample=False)
            generator, start = self._genai.Generator(self._run, options), time.perf_counter()
            generator.append_tokens(prompt)
            generator.generate_next_token()
            middle = time.perf_counter()
            for _ in range(STEPS):
                generator.generate_next_token()
        else:
            step, start = self._sequence(), time.perf_counter()
            token = int(step(prompt)[-1].argmax())
            middle = time.perf_counter()
            for _ in range(STEPS):
                token = int(step([token])[-1].argmax())
        return len(prompt) / (middle - start), STEPS / (time.perf_counter() - middle)

    def surprise(self, tokens: list[int]) -> float:
        """The mean negative log likelihood. The last tokens are given one at a time."""
        step, first = self._sequence(), len(tokens) - 1 - 4 * STEPS
        logits = np.vstack([step(tokens[:first]), *(step([each]) for each in tokens[first:-1])])
        logits -= logits.max(1, keepdims=True)
        right = logits[np.arange(len(logits)), tokens[1:]]
        return float(np.mean(np.log(np.exp(logits).sum(1)) - right))
