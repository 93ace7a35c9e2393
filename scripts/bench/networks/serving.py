"""Count the calls that a tuned network and ONNX Runtime serve while other programs take the cores.

    python -m scripts.bench.networks.serving [--seconds 5] [--turns 3] MODEL.onnx FOLDER

FOLDER holds the network that was tuned from MODEL.onnx. The inputs are those in MODEL.npz, if there
is one, and otherwise random floats and ones. Both runtimes have their default settings, and take
turns under each load. Calls are counted over all the turns, because a median would hide the stalls.
Two copies count together. With the defaults it takes two and a half minutes.
"""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import tuner
from nltsp import NltspError
from nltsp.runtime.arrays import Array
from nltsp.terminal import new_parser
from scripts.bench.tables import header, row
from tuner.importers.onnx import evaluators

_OURS, _PEER, _BUSY = "ours", "ONNX Runtime", "busy"
# The copies of the runtime, and the busy processes beside them.
_LOADS = {
    "alone": (1, 0),
    "beside one busy process": (1, 1),
    "beside two busy processes": (1, 2),
    "two copies at once": (2, 0),
}
# Idle threads stop spinning during the rest, and Linux spreads busy ones out during the warm-up.
_REST_S, _WARM_UP_S = 0.3, 0.5


class _Process:
    """The work of one process.

    All the processes are in this session, because Linux shares the cores out among sessions first,
    and only then among their threads.
    """

    call: Callable[[], object]

    @classmethod
    def start(cls, role: str, model: Path, folder: Path, inputs: dict[str, Array]) -> None:
        if role == _OURS:
            network = tuner.load(folder)
            cls.call = lambda: network(*inputs.values())
        elif role == _PEER:
            session = evaluators.session(model, threads=0)
            cls.call = lambda: session.run(None, inputs)
        else:
            cls.call = lambda: sum(range(100_000))
        cls.call()

    @classmethod
    def serve(cls, start: float, seconds: float) -> Array:
        """The time of each call that ends after the warm-up, in seconds."""
        time.sleep(max(start - time.monotonic(), 0))
        ends = [time.monotonic()]
        while ends[-1] < start + _WARM_UP_S + seconds:
            cls.call()
            ends.append(time.monotonic())
        return np.diff(ends)[np.array(ends[1:]) > start + _WARM_UP_S]


def _inputs(model: Path, folder: Path) -> dict[str, Array]:
    wanted, rng = tuner.load(folder).inputs, np.random.default_rng(0)
    if (saved := model.with_suffix(".npz")).exists():
        return dict(zip(wanted, np.load(saved).values(), strict=True))
    return {
        name: (rng.standard_normal(shape) if "float" in dtype else np.ones(shape)).astype(dtype)
        for name, (dtype, shape) in wanted.items()
    }


def _turn(processes: Sequence[ProcessPoolExecutor], seconds: float) -> list[Array]:
    start = time.monotonic() + _REST_S
    served = [process.submit(_Process.serve, start, seconds) for process in processes]
    return [each.result() for each in served]


def main() -> None:
    parser = new_parser("scripts.bench.networks.serving", __doc__)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx")
    add("folder", type=Path, metavar="FOLDER")
    add("--seconds", type=float, default=5, help="the length of one turn")
    add("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.model.is_file():
        parser.error(f"there is no file {arguments.model}.")
    if arguments.turns < 1 or arguments.seconds <= 0:
        parser.error("--turns and --seconds must be positive.")
    try:
        given = arguments.model, arguments.folder, _inputs(arguments.model, arguments.folder)
    except NltspError as error:
        parser.error(str(error))
    with ExitStack() as stack:
        fresh, processes = multiprocessing.get_context("spawn"), {}
        for role in _OURS, _PEER, _BUSY:
            processes[role] = [stack.enter_context(ProcessPoolExecutor(1, fresh)) for _ in range(2)]
            for process in processes[role]:
                process.submit(_Process.start, role, *given).result()
        names = _OURS, _PEER
        rates, slowest = ([f"{n}, {unit}" for n in names] for unit in ("calls/s", "slowest ms"))
        header("load", *rates, "× as many", *slowest)
        for load, (copies, busy) in _LOADS.items():
            times: dict[str, list[Array]] = {name: [] for name in names}
            for name in names * arguments.turns:
                running = processes[name][:copies] + processes[_BUSY][:busy]
                times[name] += _turn(running, arguments.seconds)[:copies]
            calls = [np.concatenate(each) for each in times.values()]
            ours, theirs = (copies / each.mean() for each in calls)
            worst = (f"{each.max() * 1e3:.0f}" for each in calls)
            row(load, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", *worst)


if __name__ == "__main__":
    main()
