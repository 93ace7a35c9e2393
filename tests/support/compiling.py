"""Use the backend of `torch.compile` as a user does, and see what it did."""

from unittest import mock

import torch

from nltsp.runtime.cpu.call import BoundPlan
from tuner.integrations.torch_compile import building, racing


def compiled(function, dynamic=None, **options):
    options = {"trials": 0, "out": "run", "store": None} | options
    return torch.compile(function, backend="nltsp", dynamic=dynamic, options=options)


def kernel_calls(function, *inputs):
    """The results, and how many tuned pieces gave them. Call it once first, to tune."""
    with mock.patch.object(
        BoundPlan, "__call__", autospec=True, side_effect=BoundPlan.__call__
    ) as run:
        return function(*inputs), run.call_count


def counting_builds(monkeypatch):
    """The budget of each build so far. Tuned pieces win every race, as small ones would not."""
    budgets, tune = [], building.tune_in_memory

    def counted(*arguments):
        budgets.append(arguments[3])
        return tune(*arguments)

    def won(ours, eager):
        ours()
        eager()
        return ""

    monkeypatch.setattr(building, "tune_in_memory", counted)
    monkeypatch.setattr(racing, "loss", won)
    torch.compiler.reset()
    torch.manual_seed(0)
    return budgets
