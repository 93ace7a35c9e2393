"""Call a network from PyTorch that changes its inputs or its buffers. Importing this imports torch.

Its pipeline changes nothing: it takes the buffers as its last inputs, and gives the new values as
its last outputs.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from nltsp.errors import InputError
from nltsp.runtime.cpu.call import is_broadcast
from tuner.artifacts.cpu.weights import StoredWeights
from tuner.artifacts.mixed.in_torch import tensors_in
from tuner.artifacts.mixed.pipeline import as_numpy, as_torch, check_count, handed_over
from tuner.artifacts.mixed.stored import StoredMix


class ChangingCall:
    """Keeps the buffers between calls of a `pipeline`. A call that fails changes nothing."""

    def __init__(self, mix: StoredMix, pipeline: Callable[..., Any], first: StoredWeights) -> None:
        assert mix.changes
        self._pipeline, self._changed, self._lock = pipeline, mix.changes.names, threading.Lock()
        self._inputs, self._outputs = ([port.name for port in ports] for ports in mix.users_ports)
        values = tensors_in(first)
        self._buffers = dict(zip(mix.changes.buffers, values, strict=True))

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        check_count(self._inputs, inputs)
        given = dict(zip(self._inputs, inputs, strict=True))
        writers = {name: _writer(name, given[name]) for name in self._changed if name in given}
        with self._lock:
            results = self._pipeline(*inputs, *self._buffers.values())
            results = results if type(results) is tuple else (results,)
            own: Sequence[Any] = results[: len(self._outputs)]
            answer = handed_over(own, out, self._outputs) if own else None
            for name, new in zip(self._changed, results[len(own) :], strict=True):
                if name in writers:
                    writers[name](new)
                else:
                    self._buffers[name] = new
        return answer


def _writer(name: str, value: Any) -> Callable[[Any], object]:
    """A function that writes new values into a user's input."""
    is_array = isinstance(value, np.ndarray) and value.flags.writeable
    if is_array and not (value.size and is_broadcast(value.shape, value.strides)):
        return lambda new: np.copyto(value, as_numpy(new))
    if isinstance(value, torch.Tensor) and not is_broadcast(value.shape, value.stride()):
        return lambda new: value.detach().copy_(as_torch(new))
    raise InputError(
        f"the network changes its input {name!r}. Pass an array or a tensor that can be written."
    )
