"""What a search leaves behind, for one workload or for one bucket of a range."""

from dataclasses import dataclass

from measure.device import PeerTimes
from nltsp.records.record import Record
from nltsp.runtime.cpu.interface import Interface
from nltsp.schedule.sketch import Candidate
from tuner.search.history import History
from tuner.search.ranking import Ranker


@dataclass(frozen=True)
class PlainKernel:
    """The fastest kernel with plain summation, which stands beside a winner that is Winograd's."""

    candidate: Candidate
    record: Record
    library: tuple[bytes, Interface]


@dataclass(frozen=True)
class SearchResult:
    """`best` starts with the winner. Each has the record of its last check.

    A winner for the CPU comes with its `library`. One for a
    GPU may come with its `assembly`, and with the times of torch's operator there.
    """

    best: list[tuple[Candidate, Record]]
    is_default: bool
    stopped: str
    history: History
    ranker: Ranker
    library: tuple[bytes, Interface] | None = None
    assembly: str = ""
    peer: PeerTimes | None = None
    plain: PlainKernel | None = None
