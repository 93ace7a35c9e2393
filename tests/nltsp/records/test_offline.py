"""The commands that train and evaluate."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nltsp import evaluate, train
from nltsp.cost.metrics import Ranking, summary
from nltsp.cost.models.files import KINDS, PRETRAINED, open_model
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.log import RecordLog
from tests.support.programs import AVX2, random_candidates, space_of
from tests.support.records import record_of, some_records, timed
from tests.support.runs import ROOT, SAMPLES, likes_three_rows


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("nltsp.cost.models.neural._PATIENCE", 5)
    monkeypatch.setattr("nltsp.cost.models.paper._MAX_THREADS", 1)
    monkeypatch.setattr("nltsp.cost.models.paper._WIDTH", 32)


def write(name, *rows, count=40):
    for m in rows:
        space = space_of(f"matmul:m={m},n=64,k=64")
        candidates = random_candidates(space, np.random.default_rng(m), count)
        RecordLog(Path(name)).append(
            record_of(space, c, timed(m * likes_three_rows(c.program))) for c in candidates
        )


@pytest.fixture
def run(capsys):
    def command(module, words, status=0):
        assert module.main([*words.split(), "--json"]) == status, capsys.readouterr().err
        said = capsys.readouterr()
        return said.err if status == 2 else json.loads(said.out)

    return command


def test_top_k_is_weighted_by_time_and_tau_is_a_mean_over_tasks():
    right = Ranking(np.array([1.0, 2, 3]), np.array([3.0, 2, 1]))
    backwards = Ranking(np.arange(1, 7) * 10.0, np.arange(6.0))
    alone = Ranking(np.array([9.0]), np.array([0.0]))
    expected = {"records": 10, "tasks": 3, "top1": 20 / 70, "top5": 20 / 30, "kendall_tau": 0}
    assert summary([right, backwards, alone]) == pytest.approx(expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
def test_each_kind_learns_what_carries_over_to_an_unseen_task(kind, run):
    write("seen.jsonl", 24, 36, 60, 84, 120)
    write("unseen.jsonl", 48)
    done = run(train, f"seen.jsonl --out models/mine --kind {kind}")
    assert (done["records"], done["tasks"], done["validation_tasks"]) == (200, 5, 1)
    before, after = (
        run(evaluate, f"unseen.jsonl --model {m}") for m in ("untrained", done["model"])
    )
    assert after["kendall_tau"] > max(before["kendall_tau"] + 0.2, 0.5) and after["records"] == 40


def test_one_task_is_enough_to_fine_tune_on_and_to_plot(run):
    write("one.jsonl", 60, count=60)
    first = run(train, "one.jsonl --out m.npz")
    again = run(train, "one.jsonl --model m.npz --out m.npz --plot fit.png")
    assert again["kendall_tau"] >= first["kendall_tau"] > 0.4 and again["validation_records"] == 9
    assert Path("fit.png").read_bytes().startswith(b"\x89PNG")
    assert "cannot be trained as paper" in run(
        train, "one.jsonl --model m.npz --out n --kind paper", 2
    )


def test_ctrl_c_saves_the_best_model_so_far(run, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    write("one.jsonl", 60)
    monkeypatch.setattr("nltsp.cost.models.neural.NeuralModel._step", stop)
    assert run(train, "one.jsonl --out m.npz", 130)["records"] == 40
    assert run(evaluate, "one.jsonl --model m.npz") == run(evaluate, "one.jsonl --model untrained")


def test_the_pretrained_model_is_fine_tuned_on_one_kind_of_target(run):
    write("one.jsonl", 60, count=60)
    before = run(evaluate, "one.jsonl")["kendall_tau"]
    run(train, "one.jsonl --model pretrained --out m.npz")
    assert run(evaluate, "one.jsonl --model m.npz")["kendall_tau"] > before + 0.2
    ascend = ROOT / "datasets" / "ascend" / "held-out"
    assert "several kinds" in run(train, f"one.jsonl {ascend} --model pretrained --out n.npz", 2)


def test_estimates_are_labelled_and_never_join_measurements(run):
    measured = some_records(3)
    estimated = [replace(r, outcome=timed(r.at + 1, source=Source.ESTIMATED)) for r in measured]
    RecordLog(Path("all.jsonl")).append(estimated[:2])
    assert run(evaluate, "all.jsonl")["estimated"] == 2
    RecordLog(Path("all.jsonl")).append(measured)
    assert run(evaluate, "all.jsonl").items() >= {"records": 3, "tasks": 1, "estimated": 0}.items()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("failed.jsonl --out m", "no valid record: 0 valid records, 1 failed"),
        ("few.jsonl --out m", "too little to learn from"),
        ("few.jsonl --out few.jsonl", "exists, and is not a model"),
        ("few.jsonl --out .", "is a folder"),
        ("few.jsonl --out few.jsonl/m", "cannot write in"),
        ("few.jsonl --out m --kind xgbost", "Did you mean 'xgboost'"),
        ("few.jsonl --out m --plot fit.txt", "must end in .png"),
        ("few.jsonl --out m.png --plot m.png", "would overwrite"),
        ("few.jsonl --out m --workload f.py", "Did you mean '--workloads'"),
    ],
)
def test_a_wrong_call_is_refused_with_the_remedy(words, message, run):
    few = some_records(3)
    RecordLog(Path("few.jsonl")).append(few)
    failure = Outcome(Status.TIMEOUT, Source.MEASURED, reason="slow")
    RecordLog(Path("failed.jsonl")).append([replace(few[0], outcome=failure)])
    assert message in run(train, words, 2) and RecordLog(Path("few.jsonl")).read() == few


def test_a_few_tiny_tasks_do_not_choose_the_epoch(run):
    write("all.jsonl", 60)
    write("all.jsonl", 24, 36, 48, count=3)
    assert run(train, "all.jsonl --out m.npz")["validation_records"] == 6


def test_a_trial_in_two_files_counts_once_and_other_files_are_passed_over(run, capsys):
    Path("runs").mkdir()
    write("runs/a.jsonl", 60, count=9)
    Path("runs/b.jsonl").write_bytes(Path("runs/a.jsonl").read_bytes())
    Path("runs/train.log").write_text("epoch 1", "utf-16")
    Path("runs/shape.json").write_text("[3, [224, 224]]")
    Path("runs/c.jsonl").write_text("torn")
    assert evaluate.main(["runs", "--json"]) == 0
    said = capsys.readouterr()
    assert json.loads(said.out)["records"] == 9 and said.err.count("is skipped") == 1
    assert "c.jsonl is skipped" in said.err


def test_of_a_networks_folder_only_the_trials_are_read(capsys):
    shutil.copytree(SAMPLES / "network-1", "run")
    trials = some_records(3)
    RecordLog(Path("run/records.jsonl")).append([*trials, replace(trials[0], chosen=True)])
    assert evaluate.main(["run"]) == 0
    assert capsys.readouterr().err == "3 valid records, in 1 task\n"


def test_a_model_of_another_kind_of_target_is_warned_of(caplog):
    open_model(PRETRAINED / "ascend.npz", AVX2, 0)
    assert "from ascend only, and may rank badly for cpu" in caplog.text
