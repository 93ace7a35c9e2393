"""The kinds of device that run source code. Bundles carry this module."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Route:
    """How one kind of device is reached: its worker's and probe's classes, and words for messages.

    Any of `files` under /dev shows that a machine has such a device. The environment `variable`
    selects among the devices. A Python without the `package` cannot reach one. `tries_a_kernel`
    says that the probe also runs a tiny kernel, and `tries_triton` a second one in Triton.

    Three fields are for bundles. `runs_in_opencl` says that OpenCL can check the source.
    `other_cores` is the note for a device with other cores than the candidates are for. `format_1`
    names the function that brings source of that format up to date.
    """

    worker: str
    probe: str
    noun: str
    needs: str
    choosing: str = ""
    probe_arguments: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    variable: str = ""
    package: str = ""
    tries_a_kernel: bool = True
    runs_in_opencl: bool = False
    other_cores: str = ""
    format_1: str = ""
    tries_triton: bool = False

    def is_present(self) -> bool:
        return any(any(Path("/dev").glob(name)) for name in self.files)


ROUTES = {
    "ascend": Route(
        "measure.ascend.npu.worker:NpuWorker",
        "measure.ascend.npu.probe:NpuProbe",
        "NPU",
        "CANN's environment (source set_env.sh), torch_npu and triton-ascend",
        "Check `npu-smi info`, and choose them with ASCEND_RT_VISIBLE_DEVICES.",
        files=("davinci[0-9]*",),
        variable="ASCEND_RT_VISIBLE_DEVICES",
        package="torch_npu",
        other_cores="The candidates are for {wanted} cube cores, and this NPU has {cores}. They "
        "are measured all the same. For kernels that suit it, make a bundle with "
        "--target ascend:{chip}:{cores} and a new --out.",
        format_1="measure.ascend.npu.format_1:with_keywords",
    ),
    "cuda": Route(
        "measure.gpu.worker:GpuWorker",
        "measure.gpu.probe:GpuProbe",
        "GPU",
        "NVIDIA's driver (see `nvidia-smi`), and a torch that is built for CUDA",
        "Choose them with CUDA_VISIBLE_DEVICES.",
        ("cuda",),
        ("nvidia[0-9]*", "dxg"),
        "CUDA_VISIBLE_DEVICES",
        runs_in_opencl=True,
        tries_triton=True,
    ),
    "rocm": Route(
        "measure.gpu.worker:GpuWorker",
        "measure.gpu.probe:GpuProbe",
        "GPU",
        "AMD's driver (see `rocminfo`), and a torch that is built for ROCm",
        "Choose them with HIP_VISIBLE_DEVICES.",
        ("rocm",),
        ("kfd",),
        "HIP_VISIBLE_DEVICES",
        runs_in_opencl=True,
    ),
    "opencl": Route(
        "measure.gpu.interpreter:HostWorker",
        "measure.gpu.opencl:OpenClProbe",
        "OpenCL device",
        "pyopencl, and a driver: pip install pyopencl; apt install pocl-opencl-icd",
        tries_a_kernel=False,
    ),
    "triton": Route(
        "measure.gpu.interpreter:InterpretingWorker",
        "",
        "interpreter",
        "a Triton that this Python can import",
    ),
}
