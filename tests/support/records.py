from dataclasses import replace

from nltsp.outcome import Outcome, Source, Status, Verified
from tests.support.programs import space_of
from tuner.search.history import History


def timed(*times_us, source=Source.MEASURED):
    return Outcome(Status.OK, source, times_us, Verified.DEVICE, 1e-7)


def record_of(space, candidate, outcome, **changes):
    return replace(History(space, outcome.source, []).record(candidate, outcome), **changes)


def some_records(count):
    space = space_of("matmul:m=32,n=32,k=32")
    return [record_of(space, space.default, timed(10.0 + at), at=float(at)) for at in range(count)]
