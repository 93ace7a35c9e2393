"""What a search leaves behind, for one workload or for one bucket of a range."""

from dataclasses import dataclass

from measure.device import PeerTimes
from nltsp.records.record import Record
from nltsp.schedule.sketch import Candidate
from tuner.backends.exported import Built
from tuner.search.history import History
from tuner.search.ranking import Ranker


@dataclass(frozen=True)
class PlainKernel:
    """The fastest kernel with plain summation, which stands beside a winner that is Winograd's."""

    candidate: Candidate
    record: Record
    built: Built | None


@dataclass(frozen=True)
class SearchResult:
    """`best` starts with the winner. Each has the record of its last check.

    `built` is what the backend's export needs of the device. `peer` has PyTorch's times there.
    """

    best: list[tuple[Candidate, Record]]
    is_default: bool
    stopped: str
    history: History
    ranker: Ranker
    built: Built | None = None
    peer: PeerTimes | None = None
    plain: PlainKernel | None = None
