"""The command `python -m nltsp.train`."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from nltsp.cost.models.files import (
    KINDS,
    check_replaceable,
    load_model,
    models_named,
    new_model,
    resolve,
    save_as_asked,
)
from nltsp.cost.models.model import CostModel
from nltsp.errors import InputError, unknown
from nltsp.files import user_path
from nltsp.ir.target import Target
from nltsp.records import offline
from nltsp.terminal import carry_out, console, new_parser

_EPILOG = """\
examples:
  python -m nltsp.train runs/ --out model.npz --plot model.png
  python -m nltsp.train work_dir/ --model pretrained --out tuned.npz
  python -m nltsp.train ansor.json.gz --workloads functions.py --kind xgboost --out trees.npz

Ctrl-C saves the best model so far."""


def _run(arguments: argparse.Namespace) -> int:
    offline.check_common(arguments)
    offline.check_writable(arguments.out, "--out")
    check_replaceable(arguments.out)
    if arguments.plot and arguments.plot.resolve() == arguments.out.resolve():
        raise InputError("--plot would overwrite --out. Give two names.")
    model_for = _first_models(arguments)
    # scikit-learn is slow to import. If it is missing, say so before long logs have been read.
    from nltsp.records.splits import HeldOutSplit

    tasks, counts = offline.read_tasks(arguments)
    model, *others = {model_for(task.target) for task in tasks}
    if others:
        raise InputError(
            "the records are of several kinds of target, and each has its own pretrained model. "
            "Give those of one kind, or leave --model out."
        )
    split, status = HeldOutSplit.of(tasks, model, arguments.seed), 0
    before = model.tau(split.validation)
    try:
        with offline.progress() as show:
            model.fit(
                split.training,
                split.validation,
                lambda done, most, tau: show(f"epoch {done} of at most {most}: tau {tau:.3f}"),
            )
    except KeyboardInterrupt:
        status = 130
    if model.tau(split.validation) <= before:
        warning = "warning: no epoch ranked better than the initial model. Give more records."
        console(stderr=True).print(warning, style="yellow")
    save_as_asked(model, arguments.out)
    rankings = [model.ranking(each) for each in split.validation]
    figures = offline.report(tasks, rankings, counts)
    held = {"validation_records": figures["records"], "validation_tasks": figures["tasks"]}
    if arguments.json:
        whole = {"records": sum(map(len, tasks)), "tasks": len(tasks)}
        print(
            json.dumps(figures | held | whole | {"model": str(arguments.out), "kind": model.kind})
        )
    else:
        how = "of tasks that the model has not seen" if split.by_task else "of the training tasks"
        print(f"On {figures['records']:,} held-out records {how}, which also chose the epoch:")
        print(f"{offline.figures_text(figures)}\nThe model is in {arguments.out}")
    if arguments.plot:
        from nltsp.records.plot import plot

        plot(rankings, bool(figures["estimated"]), arguments.plot)
    return status


def _first_models(arguments: argparse.Namespace) -> Callable[[Target], CostModel]:
    kind, seed = arguments.kind and arguments.kind.strip().lower(), arguments.seed
    if kind and kind not in KINDS:
        raise unknown("kind", arguments.kind, KINDS)
    name = resolve("untrained" if arguments.model is None else arguments.model)
    if name == "pretrained" and kind in (None, "nltsp"):
        return models_named(name, seed)
    if name == "untrained" or isinstance(name, Path):
        model = (
            load_model(name, seed) if isinstance(name, Path) else new_model(kind or "nltsp", seed)
        )
        if kind in (None, model.kind):
            return lambda target: model
    raise InputError(f"--model {name} cannot be trained as {kind or 'nltsp'}. Leave --model out.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("nltsp.train", "Train a cost model on records.", _EPILOG)
    add = parser.add_argument
    add("--out", required=True, type=user_path, metavar="MODEL", help="the file to write")
    add("--kind", metavar="|".join(KINDS), help="the kind of model (default: nltsp)")
    add(
        "--model",
        metavar="PATH|pretrained",
        help="fine-tune this model, instead of starting afresh",
    )
    offline.add_common(parser)
    return carry_out(parser, argv, _run)


if __name__ == "__main__":
    sys.exit(main())
