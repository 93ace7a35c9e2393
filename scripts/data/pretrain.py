"""Rebuild the pretrained weights in `nltsp/cost/models/pretrained`.

    python -m scripts.data.pretrain --public-logs DIR --timings DIR [cpu] [cuda] [ascend]

The held-out networks of the datasets are never trained on. `cuda` needs Triton.
"""

import argparse
from dataclasses import replace

from nltsp.cost.models.files import PRETRAINED, new_model, save_model
from nltsp.cost.models.model import CostModel
from nltsp.cost.tasks import TimedTrees
from nltsp.records.splits import HeldOutSplit
from nltsp.terminal import new_parser
from scripts.collect import DATASETS
from scripts.data import public_logs

_OURS = {"cpu": ["cpu", "layers", "metaschedule"], "cuda": ["cuda"], "ascend": ["ascend"]}
_PUBLIC = {
    "cpu": [f"ansor/x86_{name}_1k.json.gz" for name in ("conv2d", "matmul")],
    "cuda": [public_logs.A100, *public_logs.ansor_logs("a100")],
    "ascend": [],
}
# Another tuner's log names a GPU's architecture, whose parts have from half to 1.3 times the cores.
_OTHER_CORES = (0.63, 1.3)


def pretrained(arguments: argparse.Namespace, kind: str, seed: int) -> CostModel:
    folders = [each for name in _OURS[kind] for each in DATASETS.glob(f"{name}/training")]
    ours = [task for folder in folders for task in public_logs.tasks_in(folder)]
    public = [task for name in _PUBLIC[kind] for task in public_logs.tasks(arguments, name)]
    if kind != "cuda":
        return _trained(kind, ours + public, seed)
    from scripts.data import triton_timings

    # The network for whole kernels is trained apart, because its many small tasks would crowd the
    # others out of every batch.
    model = new_model("nltsp", seed)
    model.targets.add(kind)
    # These tasks are too few to spare any: the model then misjudges a whole operator.
    model.fit([*map(model.examples, ours + public + _on_other_parts(public))], [], lambda *_: None)
    products = [
        t for table in triton_timings.TRAINING for t in triton_timings.tasks(arguments, table)
    ]
    of_kernels = _trained("cuda, whole kernels", products, seed).state()
    model.restore(model.state() | {n: a for n, a in of_kernels.items() if n.startswith("kernel.")})
    return model


def _on_other_parts(tasks: list[TimedTrees]) -> list[TimedTrees]:
    """The tasks with wrong counts of cores, so that the model does not lean on the exact one."""
    for task in tasks:
        task.parts()
    return [
        replace(task, target=replace(task.target, cores=round(share * task.target.cores)))
        for task in tasks
        for share in _OTHER_CORES
    ]


def _trained(name: str, tasks: list[TimedTrees], seed: int) -> CostModel:
    model = new_model("nltsp", seed)
    split = HeldOutSplit.of(tasks, model, seed)
    model.fit(split.training, split.validation, lambda *_: None)
    counts = f"{sum(map(len, tasks)):,} records in {len(tasks)} tasks"
    print(f"{name}: {counts}, validation's tau {model.tau(split.validation):.3f}", flush=True)
    return model


def main() -> None:
    parser = new_parser("scripts.data.pretrain", __doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND")
    public_logs.add_options(parser)
    arguments = parser.parse_intermixed_args()
    for kind in arguments.kinds or _OURS:
        save_model(pretrained(arguments, kind, seed=0), PRETRAINED / f"{kind}.npz")


if __name__ == "__main__":
    main()
