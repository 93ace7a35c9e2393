"""The packager of each kind of accelerator."""

from tuner.backends.packaging.ascend import AscendPackager
from tuner.backends.packaging.gpu import GpuPackager
from tuner.backends.roles import Packager

PACKAGERS: dict[str, Packager] = {
    "ascend": AscendPackager(),
    "cuda": GpuPackager("cuda"),
    "rocm": GpuPackager("rocm"),
}
