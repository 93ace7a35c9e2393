"""Rebuild the pretrained weights in `nltsp/cost/models/pretrained`.

    python -m scripts.data.pretrain --public-logs DIR [cpu] [cuda] [ascend]

The held-out networks of the datasets are never trained on.
"""

from nltsp.cost.models.files import PRETRAINED, new_model, save_model
from nltsp.records.splits import HeldOutSplit
from nltsp.terminal import new_parser
from scripts.collect import DATASETS
from scripts.data import public_logs

_OURS = {"cpu": ["cpu", "metaschedule"], "cuda": ["cuda"], "ascend": ["ascend"]}
_PUBLIC = {
    "cpu": [f"ansor/x86_{name}_1k.json.gz" for name in ("conv2d", "matmul")],
    "cuda": [
        public_logs.A100,
        *(f"ansor/a100_{name}.log.gz" for name in ("conv2d", "depthwise", "matmul", "pooling")),
    ],
    "ascend": [],
}


def main() -> None:
    parser = new_parser("scripts.data.pretrain", __doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND")
    public_logs.add_options(parser)
    arguments = parser.parse_intermixed_args()
    for kind in arguments.kinds or _OURS:
        folders = [each for name in _OURS[kind] for each in DATASETS.glob(f"{name}/training")]
        tasks = [task for folder in folders for task in public_logs.tasks_in(folder)]
        tasks += [task for name in _PUBLIC[kind] for task in public_logs.tasks(arguments, name)]
        model = new_model("nltsp", seed=0)
        split = HeldOutSplit.of(tasks, model, seed=0)
        model.fit(split.training, split.validation, lambda *_: None)
        save_model(model, PRETRAINED / f"{kind}.npz")
        counts = f"{sum(map(len, tasks)):,} records in {len(tasks)} tasks"
        print(f"{kind}: {counts}, validation's tau {model.tau(split.validation):.3f}", flush=True)


if __name__ == "__main__":
    main()
