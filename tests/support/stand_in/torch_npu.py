"""Stands in for torch_npu. Triton's interpreter runs the kernels, behind a strict `triton.jit`.

`import torch` loads it, as it does the real one. With TRITON_INTERPRET=1, tensors stay
on the host. Without it they are on a pretended device.
The file named in STAND_IN_FAULTS has a word for each worker in turn: `fault`, `hang` or `fine`.
"""

import contextlib
import os
import time
import types
from pathlib import Path

import clocks
import later_triton
import torch

_state = types.SimpleNamespace(fate="fine", device=0)
_names = os.environ.get("STAND_IN_NPUS", "Ascend910B3").split()
_interprets = os.environ.get("TRITON_INTERPRET") == "1"
# The vendor's runtime reads it once.
_blocks = "1" in (os.environ.get("ASCEND_LAUNCH_BLOCKING"), os.environ.get("STAND_IN_BLOCKING"))


class _Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self._at = time.perf_counter() if _interprets else clocks.device_s

    def query(self):
        return _blocks

    def elapsed_time(self, end):
        return 1e3 * (end._at - self._at)


def _set_device(number):
    _state.device = number
    with Path(os.environ["STAND_IN_LOG"]).open("a") as log:
        log.write(f"{number} {os.getpid()}\n")
    if faults := os.environ.get("STAND_IN_FAULTS"):
        _state.fate, *rest = [*Path(faults).read_text().split(), "fine"]
        Path(faults).write_text(" ".join(rest))


@contextlib.contextmanager
def _device(device):
    before, _state.device = _state.device, device.index
    yield
    _state.device = before


def _synchronize():
    if _state.fate == "hang":
        time.sleep(3600)
    if _state.fate == "fault":
        raise RuntimeError("NPU function error: AclrtSynchronizeDevice, error code is 507015")


_npu = types.SimpleNamespace(
    Event=_Event,
    config=types.SimpleNamespace(),
    current_device=lambda: _state.device,
    device=_device,
    device_count=lambda: len(_names),
    get_device_properties=lambda at: types.SimpleNamespace(name=_names[at]),
    is_available=lambda: bool(_names),
    set_device=_set_device,
    synchronize=_synchronize,
)
if _interprets:
    torch.Tensor.npu, torch.npu = lambda tensor: tensor, _npu
else:
    import pretended_graphs
    import pretended_npu

    pretended_graphs.install(_npu)
    pretended_npu.install(_npu)
    time.perf_counter = lambda: clocks.host_s
later_triton.install()


def __getattr__(name):
    return getattr(torch.ops.npu, name)
