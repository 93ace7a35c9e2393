"""The carried code: the modules that are copied for workers under another Python, and into bundles.

All of it, this module included, keeps to numpy and Python 3.10.
"""

import pkgutil
import shutil
from pathlib import Path

from measure.workers.pool import WorkerSpec
from nltsp.files import user_path

_CARRIED = {
    "nltsp": "__init__ codec cpus errors files lines outcome scratch terminal",
    "nltsp/ir": "__init__ dtype index operators sizes",
    "nltsp/ir/values": "__init__ nodes",
    "nltsp/runtime": "__init__ arrays plan ranges stored",
    "nltsp/runtime/gpu": "__init__ compilers driver launches tf32 triton_build triton_home",
    "nltsp/codegen": "__init__",
    "nltsp/codegen/gpu": "__init__ common.h cuda.h headers rocm.h",
    "nltsp/codegen/triton": "__init__ launcher",
    "measure": "__init__ run",
    "measure/checks": "__init__ compare inputs verify",
    "measure/workers": (
        "__init__ bundle carried device_queue discovery job pool remote routes serve"
    ),
    "measure/ascend": "__init__",
    "measure/ascend/npu": "__init__ events format_1 installation probe repeats worker",
    "measure/gpu": "__init__ checking interpreter opencl opencl.h probe rounding worker",
}
# GPU kernels are compiled into this folder of the carried code, where the workers find them.
BUILT = "built"


def carry_code(folder: Path) -> None:
    """Copy the carried code into `folder`.

    Workers get this copy and not our whole environment, whose packages would hide the user's.
    """
    for package, modules in _CARRIED.items():
        (folder / package).mkdir(parents=True, exist_ok=True)
        for file in (name if "." in name else f"{name}.py" for name in modules.split()):
            top, _, below = package.partition("/")
            content = pkgutil.get_data(top, str(Path(below, file)))  # It may lie in a bundle.
            assert content is not None
            (folder / package / file).write_bytes(content)


def spec_under(python: str, handler: str, code: Path) -> WorkerSpec:
    """The spec of a worker that runs under `python`, with the carried `code`.

    The Python's path is made absolute, because a worker starts in a folder of its own.
    """
    found = str(user_path(shutil.which(python) or python).absolute())
    # The vendor's runtime maps the device's memory, so a process's size says nothing.
    return WorkerSpec(
        handler,
        memory_bytes=1 << 62,
        python=(found,),
        path=(str(code),),
        program=code / "measure" / "workers" / "serve.py",
    )
