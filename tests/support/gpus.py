"""GPU targets, candidates with chosen decisions, and their runs through OpenCL."""

import tempfile
from pathlib import Path

from measure.sources import source_of
from measure.workers.job import write_job
from nltsp.codec import decode
from nltsp.ir.chips.gpu import CHIPS, gpu_target
from nltsp.outcome import Outcome
from nltsp.schedule.sketch import Candidate
from tests.support.programs import space_of


def target_of(chip):
    return gpu_target(CHIPS[chip].kind, chip)


def gpu_space(spec, chip="sm_80", **options):
    return space_of(spec, target_of(chip), **options)


def candidate_with(sketch, **decisions):
    """The default, but for the holes with these last names."""
    values = [decisions.pop(hole.name.rpartition(".")[2], hole.default) for hole in sketch.holes]
    assert not decisions
    return Candidate(sketch, tuple(values))


def source(space, candidate):
    return source_of(candidate.program, space.workload.problem, space.target)


def run_all(opencl, space, sources):
    job = Path(tempfile.mkdtemp(dir="."), "job").absolute()
    write_job(space.workload.problem, job, 0)
    return [decode(Outcome, opencl.measure(str(job), each, 0)) for each in sources]
