"""The command `python -m nltsp.evaluate`."""

import argparse
import json
import sys
from collections.abc import Sequence

from nltsp.cost.models.files import models_named, resolve
from nltsp.records import offline
from nltsp.terminal import carry_out, new_parser

_EPILOG = """\
examples:
  python -m nltsp.evaluate runs/ --model model.npz
  python -m nltsp.evaluate ansor.json --workloads functions.py --json

Top-k is the sum of the tasks' best times, divided by the sum of the best time among each
task's k best-ranked records. Kendall's tau is the mean over tasks."""


def _run(arguments: argparse.Namespace) -> int:
    offline.check_common(arguments)
    model_for = models_named(resolve(arguments.model), arguments.seed)
    tasks, counts = offline.read_tasks(arguments)
    rankings = []
    for task in tasks:
        model = model_for(task.target)
        rankings.append(model.ranking(model.examples(task)))
    figures = offline.report(tasks, rankings, counts)
    print(json.dumps(figures) if arguments.json else offline.figures_text(figures))
    if arguments.plot:
        from nltsp.records.plot import plot

        plot(rankings, bool(figures["estimated"]), arguments.plot)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("nltsp.evaluate", "Say how well a cost model ranks records.", _EPILOG)
    parser.add_argument(
        "--model", metavar="PATH|pretrained|untrained|random", help="(default: pretrained)"
    )
    offline.add_common(parser)
    return carry_out(parser, argv, _run)


if __name__ == "__main__":
    sys.exit(main())
