"""Measure the cost model, as the mean and the standard deviation of three seeds.

    python -m scripts.bench.model --public-logs DIR [PART ...]

    cpu       ranking the held-out networks of datasets/cpu, beside the rivals
    layers    the same for datasets/layers, whose weights are cold
    a100      the same on four folds of the public A100 set
    ablation  what each part of our model is worth
    scoring   candidates a second, beside MetaSchedule
    search    a quarter of the trials against --model random, and --trials 0
    plug-in   stock MetaSchedule with its model, and with ours
    logs      every public log is read
    memory    training on 200,000 records

All of them take about four hours on two cores. Run it again, and it goes on where it stopped; after
a change, empty --keep. Run nothing else beside scoring, search and plug-in.
"""

from nltsp.terminal import new_parser
from scripts.bench.model import ablation, logs, plug_in, ranking, scoring, search
from scripts.bench.model.figures import run_parts

_PARTS = {
    "cpu": ranking.cpu,
    "layers": ranking.layers,
    "a100": ranking.a100,
    "ablation": ablation.ablation,
    "scoring": scoring.scoring,
    "search": search.search,
    "plug-in": plug_in.plug_in,
    "logs": logs.logs,
    "memory": logs.memory,
}


def main() -> None:
    parser = new_parser("scripts.bench.model", __doc__)
    parser.add_argument(
        "--only",
        default="",
        metavar="WORD",
        help="use only the models or logs with this word in their name",
    )
    run_parts(parser, _PARTS)


if __name__ == "__main__":
    main()
