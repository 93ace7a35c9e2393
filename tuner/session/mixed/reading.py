"""Read a network's file, as a whole if it can be tuned as one, and else in stretches."""

from pathlib import Path

from measure.device import RemoteBackend
from tuner.importers.files import check_file, read_split
from tuner.importers.original import UnreadError
from tuner.session.mixed.run import MixedRun
from tuner.session.network.run import NetworkRun
from tuner.session.options import Options
from tuner.session.setup import Setup


def run_of(path: Path, options: Options, remote: RemoteBackend | None) -> NetworkRun | MixedRun:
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
            "Its own framework could run that, but keeps to no goal for memory. Leave the goal out."
        )
    if not setup.backend.linker:
        raise unread.with_remedy(
            "Only on the CPU can that be left to its own framework. Export the network without it, "
            "or use torch.compile(backend='nltsp'), which leaves such parts to PyTorch."
        )
    given = options.input_shape, options.inputs, setup.seed, setup.target.cores
    return MixedRun.of(path, setup, read_split(path, *given, unread))
