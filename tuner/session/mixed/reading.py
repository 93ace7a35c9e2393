"""Read a network's file, as a whole if it can be tuned as one, and else in stretches."""

from pathlib import Path
from typing import TYPE_CHECKING

from measure.device import RemoteBackend
from tuner.importers.examples import read_examples
from tuner.importers.files import check_file
from tuner.importers.original import UnreadError
from tuner.importers.shapes import parse_shapes
from tuner.session.network.run import NetworkRun
from tuner.session.options import Options
from tuner.session.setup import Setup

if TYPE_CHECKING:
    from tuner.session.mixed.run import MixedRun


def run_of(path: Path, options: Options, remote: RemoteBackend | None) -> "NetworkRun | MixedRun":
    check_file(path)
    setup = Setup.of(options, remote=remote, exports=True)
    if remote and (linker := setup.backend.linker):
        linker.check_runs_here(setup.target)
    try:
        return NetworkRun.of(path, setup)
    except UnreadError as error:
        # Without its traceback, it does not keep the first reading's weights alive.
        unread = error.with_traceback(None)
    if setup.memory:
        raise unread.with_remedy(
            "ONNX Runtime could run them, but keeps to no goal for memory. Leave that out."
        )
    if not setup.backend.linker:
        raise unread.with_remedy(
            "Only on the CPU can they be left to ONNX Runtime. Export the network without them, or "
            "use torch.compile(backend='nltsp'), which leaves them to PyTorch."
        )
    # These import onnx, which takes most of a second.
    from tuner.importers.onnx.mixed.split import SplitModel
    from tuner.session.mixed.run import MixedRun

    given = parse_shapes(options.input_shape, lowest=0), read_examples(options.inputs)
    return MixedRun.of(
        path, setup, SplitModel(path, *given, setup.seed, setup.target.cores, unread)
    )
