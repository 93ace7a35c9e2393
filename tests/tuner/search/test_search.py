from dataclasses import replace
from pathlib import Path

import pytest

from nltsp.cost.models.model import RandomModel
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.nest import Nest
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.log import RecordLog
from nltsp.records.logs.reading import RecordCounts, read_records
from nltsp.runtime.planning import plan_of
from tests.support.gpus import target_of
from tests.support.programs import AVX2, all_illegal, space_of
from tests.support.records import record_of, timed
from tests.support.runs import MadeUpDevice, search
from tuner.backends.space import Space
from tuner.search import store
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.search.search import Search

SPACE = space_of("matmul:m=420,n=256,k=256")
LOG = RecordLog(Path("records.jsonl"))
FAILED = Outcome(Status.BUILD_ERROR, Source.MEASURED, reason="the compiler is broken")


def test_it_finds_what_the_prior_does_not_know_and_measures_nothing_twice():
    device = MadeUpDevice()
    run, history, stopped = search(SPACE, device, trials=60)
    assert (
        stopped == "the trials are spent"
        and len(device.seen) == len({r.tree for r in history.records}) == 60
    )
    winner, outcome = run.choose(0)
    assert (winner.decisions["out.rows"], outcome.latency_us) == (3, 100)


def test_a_seed_fixes_the_search():
    runs = [MadeUpDevice() for _ in range(3)]
    for at, seed in enumerate([1, 1, 2]):
        search(SPACE, runs[at], trials=25, seed=seed, log=f"{at}.jsonl")
    assert runs[0].seen == runs[1].seen != runs[2].seen


def test_descent_tries_the_neighbours_of_the_best_even_when_the_model_is_blind():
    _, history, _ = search(SPACE, MadeUpDevice(), trials=40, model=RandomModel(0))
    earlier, last = history.records[:-4], history.records[-1]
    steps = [len(dict(last.decisions.items() - record.decisions.items())) for record in earlier]
    assert min(steps) <= 1


def test_resuming_measures_only_what_is_new():
    first, second = MadeUpDevice(), MadeUpDevice()
    search(SPACE, first, trials=10)
    _, history, _ = search(SPACE, second, trials=10)
    assert len(second.seen) == 10 and not set(first.seen) & set(second.seen)
    assert len(history.records) == len(LOG.read()) == 20


@pytest.mark.parametrize(("spec", "size"), [("matmul:m=1,n=1,k=1", 1), ("matmul:m=2,n=8,k=1", 2)])
@pytest.mark.scenario("Search never ends")
def test_it_stops_when_the_space_is_spent(spec, size):
    _, history, stopped = search(space_of(spec), MadeUpDevice(), trials=64)
    assert (len(history.records), stopped) == (
        size,
        "every legal candidate in the space has been tried",
    )


@pytest.mark.scenario("Search never ends")
def test_it_stops_when_every_candidate_is_illegal():
    space, device = all_illegal(SPACE), MadeUpDevice()
    run, _, stopped = search(space, device, trials=5)
    assert not device.seen and "every legal candidate" in stopped and run.choose(0) is None
    assert space.default.excess() == "L1: needs 2 KiB, has 1 KiB"


@pytest.mark.scenario("No usable result")
def test_it_gives_up_when_everything_fails_and_starts_over_once_that_is_mended():
    run, history, stopped = search(SPACE, MadeUpDevice(lambda _: FAILED), trials=500)
    assert stopped.endswith("all failed") and len(history.records) < 50 and run.choose(0) is None
    mended = MadeUpDevice()
    search(SPACE, mended, trials=1)
    assert mended.seen == [SPACE.default.program]


@pytest.mark.scenario("One bad candidate ends the run")
def test_three_bad_candidates_among_eight(monkeypatch):
    fill, calls = Nest.fill, iter(range(99))
    monkeypatch.setattr(Nest, "fill", lambda *given: 1 / 0 if next(calls) == 2 else fill(*given))
    raised, crashed = (
        Outcome(status, Source.MEASURED, reason="why")
        for status in (Status.RUN_ERROR, Status.CRASH)
    )
    verdicts, known = iter([50.0, 40.0, raised, 20.0, crashed, 30.0, 60.0]), {}
    device = MadeUpDevice(
        lambda program: known.get(program) or known.setdefault(program, next(verdicts))
    )
    run, history, _ = search(SPACE, device, trials=8)
    failures = [r.outcome for r in history.records if r.latency_us is None]
    assert [outcome.status for outcome in failures] == [
        Status.BUILD_ERROR,
        Status.RUN_ERROR,
        Status.CRASH,
    ]
    assert "while scheduling: ZeroDivisionError" in failures[0].reason
    assert run.choose(0)[1].latency_us == 20


@pytest.mark.scenario("Wrong output")
def test_a_winner_that_fails_its_second_check_gives_way_for_good():
    device = MadeUpDevice()
    run, history, _ = search(SPACE, device, trials=12)
    (best,), judge = history.best(1), device.judge
    wrong = Outcome(Status.WRONG, Source.MEASURED, reason="off")
    device.judge = lambda program: wrong if program == best.program else judge(program)
    assert run.choose(0)[0] != best
    assert best.key not in [
        candidate.key for candidate in History(SPACE, Source.MEASURED, [LOG]).best(99)
    ]


def test_a_failure_of_the_machine_does_not_ban_the_best_for_good():
    run, history, _ = search(SPACE, device := MadeUpDevice(), trials=5)
    best = history.best(1)
    device.judge = lambda _: FAILED
    assert run.choose(0) is None
    assert History(SPACE, Source.MEASURED, [LOG]).best(1) == best


@pytest.mark.scenario("Tuned is slower")
def test_the_default_is_timed_the_same_way_and_kept_if_nothing_beats_it():
    device = MadeUpDevice(lambda program: 10.0 if program == SPACE.default.program else 11.0)
    run, _, _ = search(SPACE, device, trials=12)
    assert device.seen[0] == SPACE.default.program and run.choose(0)[0] == SPACE.default


@pytest.mark.scenario("Failed or zero timings")
def test_failures_and_zero_times_are_never_the_best():
    odd = [timed(0.0), timed(), replace(FAILED, times_us=(1e10,))]
    LOG.append(record_of(SPACE, SPACE.default, outcome, at=at) for at, outcome in enumerate(odd))
    assert History(SPACE, Source.MEASURED, [LOG]).best_us is None
    LOG.append([record_of(SPACE, SPACE.sketches[1].default, timed(7.0))])
    assert History(SPACE, Source.MEASURED, [LOG]).best_us == 7


@pytest.mark.scenario("Record for the wrong target")
def test_only_records_of_this_target_and_source_count_and_a_miss_is_stated(caplog):
    wider = replace(SPACE, target=replace(AVX2, chip="avx512", device="a newer CPU"))
    LOG.append(
        [
            record_of(wider, SPACE.default, timed(1.0)),
            record_of(SPACE, SPACE.default, timed(2.0, source=Source.ESTIMATED)),
            record_of(SPACE, SPACE.default, timed(3.0)),
        ]
    )
    third = replace(SPACE, target=replace(AVX2, device="a third CPU"))
    assert [History(space, Source.MEASURED, [LOG]).best_us for space in (wider, SPACE, third)] == [
        1,
        3,
        None,
    ]
    (miss,) = caplog.messages
    assert "no record for cpu:avx2 (a third CPU, cores=2). Those for cpu:avx512" in miss


@pytest.mark.scenario("Record for the wrong target")
def test_merged_files_keep_the_records_of_each_target():
    wider = replace(SPACE, target=replace(AVX2, chip="avx512", device="a newer CPU"))
    paths = [Path("wider.jsonl"), Path("ours.jsonl")]
    for path, space, time_us in zip(paths, (wider, SPACE), (1.0, 3.0), strict=True):
        RecordLog(path).append([record_of(space, SPACE.default, timed(time_us), at=1.0)])
    LOG.path.write_bytes(b"".join(path.read_bytes() for path in paths))
    assert [History(each, Source.MEASURED, [LOG]).best_us for each in (wider, SPACE)] == [1, 3]
    assert [record.latency_us for record in read_records([*paths, LOG.path], RecordCounts())] == [
        1,
        3,
    ]


@pytest.mark.parametrize(
    ("spec", "target"),
    [
        ("rms_norm:m=3,n=48000", ascend_target()),
        ("conv2d:h=64,w=64,ci=256,co=256,layout=nchw", target_of("gfx90a")),
    ],
    ids=["ascend", "gpu"],
)
@pytest.mark.scenario("Device limits")
def test_where_large_tiles_do_not_fit_smaller_ones_are_tried(spec, target):
    space = space_of(spec, target)
    _, history, _ = search(space, MadeUpDevice(lambda _: 9.0), trials=8, model=RandomModel(0))
    assert len(history.records) == 8 and all(map(space.rebuild, history.records))


@pytest.mark.parametrize(
    "change",
    [
        {"fingerprint": "0" * 16, "tree": space_of("softmax").default.tree},
        {"sketch": "gone"},
        {"decisions": {"out.rows": 4}},
    ],
)
def test_a_record_of_other_rules_still_trains_but_is_never_rebuilt(change):
    LOG.append([record_of(SPACE, SPACE.default, timed(1.0), **change)])
    history = History(SPACE, Source.MEASURED, [LOG])
    assert len(history.records) == 1 and history.best(1) == []


def test_an_algorithm_is_derived_only_where_it_applies():
    def algorithms(spec, **options):
        return {sketch.algorithm.name for sketch in space_of(spec, **options).sketches}

    assert algorithms("conv2d") == {"direct", "gemm", "winograd2", "winograd4", "winograd6"}
    assert algorithms("conv2d", use_winograd=False) == {"direct", "gemm"}
    assert algorithms("conv2d:n=2,k=1") == {"matmul"}
    assert algorithms("conv2d:k=1,layout=nchw") == {"matmul", "weights_last_matmul"}
    assert algorithms("softmax") == algorithms("matmul:n=1") == {"direct", "split"}
    assert algorithms("conv2d:stride=2") == algorithms("conv2d")
    assert algorithms("conv2d:k=5") == {"direct", "gemm", "winograd2", "winograd4"}
    for keys in ("stride=3", "dilation=2", "k=9", "groups=64", "dtype=int32"):
        assert algorithms(f"conv2d:{keys}") <= {"direct", "gemm"}


def test_no_sketch_has_scratch_that_dwarfs_large_tensors():
    small, large = ({s.name for s in space_of(f"conv2d:n={n}").sketches} for n in (1, 100))
    assert {"winograd4/root/rows", "winograd4/fused/rows"} & large == {"winograd4/fused/rows"}
    assert "winograd4/root/rows" in small and "direct/root/columns" in large


def test_a_search_starts_from_the_stores_nearest_workloads():
    Path("store").mkdir()
    for spec in ("matmul:m=96,n=64,k=64", "matmul:m=6000,n=64,k=64", "batch_matmul:m=48"):
        other = space_of(spec)
        log = store.log_path(Path("store"), other.workload.spec)
        search(other, MadeUpDevice(), trials=24, model=RandomModel(0), log=log)
    Path("store/damaged.jsonl").write_text("{")
    space, device = space_of("matmul:m=48,n=64,k=64"), MadeUpDevice()
    found = store.similar(Path("store"), space, device.source)
    assert [records[0].workload[:11] for records in found] == ["matmul:m=96", "matmul:m=60"]
    history, ranker = History(space, device.source, []), Ranker(RandomModel(0), space.target)
    run = Search(space, ranker, device, history, Budget(trials=3), 0)
    run.start_from(found)
    run.run()
    assert history.records[1].latency_us == 100 < history.records[0].latency_us


def test_with_cold_weights_an_algorithm_that_the_model_dislikes_is_found():
    space = space_of("conv2d:h=7,w=7,ci=64,co=64")
    cold = replace(space.workload, algorithm=replace(space.workload.algorithm, cold=True))

    def streaming(program):
        return sum(tensor.size_bytes for tensor in plan_of(program).weights) / 1e3

    _, history, _ = search(Space.of(cold, space.target), MadeUpDevice(streaming), trials=25)
    families = [record.sketch.partition("/")[0] for record in history.records]
    assert {"direct", "winograd2", "winograd4"} <= set(families[:9])
    assert sum(family.startswith("winograd") for family in families[9:]) < 4
