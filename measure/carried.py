"""The code that workers under another Python see, and that bundles carry, this module among it.

All of it keeps to numpy and Python 3.10.
"""

import pkgutil
import shutil
from pathlib import Path

from measure.pool import Recipe
from nltsp.files import user_path

_CARRIED = {
    "nltsp": "__init__ codec errors files index lines outcome terminal value",
    "measure": "__init__ arrays bundle carried compare conveyor cpus discovery inputs job pool "
    "remote routes run scratch serve verify",
    "measure/ascend": "__init__ events installation launcher npu probe repeats",
    "measure/gpu": "__init__ checking common.h compilers cuda.h driver launches opencl opencl.h "
    "probe rocm.h worker",
}
# GPU kernels are compiled into this folder of the carried code, where the workers find them.
BUILT = "built"


def carry_code(folder: Path) -> None:
    """Copy what workers and a bundle's runner need. Our own packages must not hide the user's."""
    for package, modules in _CARRIED.items():
        (folder / package).mkdir(parents=True, exist_ok=True)
        for file in (name if "." in name else f"{name}.py" for name in modules.split()):
            top, _, below = package.partition("/")
            content = pkgutil.get_data(top, str(Path(below, file)))  # It may lie in a bundle.
            assert content is not None
            (folder / package / file).write_bytes(content)


def recipe_under(python: str, handler: str, code: Path) -> Recipe:
    """A worker starts in a folder of its own, so a relative path to its Python would be lost."""
    found = str(user_path(shutil.which(python) or python).absolute())
    # The vendor's runtime maps the device's memory, so a process's size says nothing.
    return Recipe(
        handler,
        memory_bytes=1 << 62,
        python=(found,),
        path=(str(code),),
        program=code / "measure" / "serve.py",
    )
