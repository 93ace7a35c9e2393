"""Time calls on an NPU. Exported kernels hold a copy of these functions and of `DISTURBING`."""

import time
from collections.abc import Callable

# Variables that must be unset before torch is imported, if a verdict or a time is to be true.
DISTURBING = (
    # These wait for the device after each launch, or slow the host.
    "ASCEND_LAUNCH_BLOCKING TRITON_ENABLE_TASKQUEUE PYTORCH_NO_NPU_MEMORY_CACHING "
    "TORCH_NPU_SANITIZER ACL_DUMP_DATA ASCEND_GLOBAL_LOG_LEVEL "
    # These skip a launch, or a compilation.
    "TRITON_COMPILE_ONLY TRITON_REGISTER_TENSOR_MSPROF TRITON_ASCEND_COMPILE_SPEED_OPT "
    # These compile another kernel than the one in the source.
    "TRITON_DEBUG TRITON_ENABLE_SANITIZER TRITON_DEVICE_PRINT LLVM_EXTRACT_DI_LOCAL_VARIABLES "
    "TRITON_KERNEL_OVERRIDE TRITON_ASCEND_ARCH TRITON_F32_DEFAULT "
    # These turn a NaN or an infinity into a number.
    "INF_NAN_MODE_ENABLE INF_NAN_MODE_FORCE_DISABLE"
)


def device_times_us(call: Callable[[], object], samples: int) -> list[float]:
    """The time of one call on the device, between two events, several times over."""
    import torch

    npu = torch.npu  # type: ignore[attr-defined]
    ballast = torch.zeros(4096, 4096, dtype=torch.float16).npu()  # type: ignore[attr-defined]

    def run(calls: int, products: int) -> tuple[float, bool]:
        start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
        for _ in range(products):
            ballast @ ballast
        call()
        start.record()
        for _ in range(calls):
            call()
        end.record()
        waited = start.query()
        npu.synchronize()
        return 1e3 * start.elapsed_time(end) / calls, waited

    # A short kernel takes longer to launch than to run. So matrix products keep the device busy
    # until all the calls are queued, and the calls then run back to back.
    first_us, products = run(1, 0)[0], 0
    if first_us > 1e5:
        return [first_us]
    calls = min(max(int(4000 / max(first_us, 1)), 1), 20)
    while first_us < 4000 and products < 256 and run(calls, products)[1]:
        products = max(4 * products, 4)
    return [run(calls, 2 * products)[0] for _ in range(samples)]


def wall_time_us(call: Callable[[], object]) -> float:
    """The time of one call in a Python loop: the host's or the device's, whichever is longer."""
    import torch

    def run(calls: int) -> float:
        torch.npu.synchronize()  # type: ignore[attr-defined]
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.npu.synchronize()  # type: ignore[attr-defined]
        return 1e6 * (time.perf_counter() - start) / calls

    if (first_us := run(1)) > 1e4:
        return first_us
    return sorted(run(int(1e4 / first_us)) for _ in range(3))[1]
