"""Open what a tuning run left. This needs only numpy."""

import os
from typing import Any

from nltsp.errors import check_number, naming_extras
from nltsp.files import user_path
from tuner.artifacts.cpu.opening import open_network
from tuner.artifacts.kernel import Kernel
from tuner.artifacts.network_files import holds_network
from tuner.artifacts.package_files import DeviceNetwork, package_in


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Any:
    """The `Kernel` or `Network` in the folder `path`, or in the folder of that file.

    On the CPU it runs on `threads` threads: by default, as many as it was tuned for. An export is
    code, so load only folders that you trust.
    """
    check_number("threads", threads, 1, whole=True)
    place = user_path(path)
    folder = place.parent if place.is_file() else place
    with naming_extras():
        if package := package_in(folder):
            return DeviceNetwork(package)
        if holds_network(folder):
            return open_network(folder, threads)
        return Kernel(folder, None, threads)
