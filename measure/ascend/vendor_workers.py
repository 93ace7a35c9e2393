"""How to start a worker that runs the vendor's tools."""

from pathlib import Path

from measure.ascend.tools import Tools
from measure.workers.pool import WorkerSpec
from nltsp.outcome import Status


def vendor_spec(tools: Tools, handler: str, *arguments: str) -> WorkerSpec:
    """A worker for a class of `vendor.py`."""
    return WorkerSpec(
        f"{Path(__file__).with_name('vendor.py')}:{handler}",
        (str(tools.folder), *arguments),
        Status.BUILD_ERROR,
        python=(tools.python, "-I", "-S"),
        path=(),
        environment={"TRITON_INTERPRET": "0"},
    )
