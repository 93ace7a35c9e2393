"""A task that is left to torch, as a function that fills its output in place."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nltsp.codegen.triton.values import identifier
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.sizes import dimension, size_name
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Call, Plan
from tuner.algorithms.attention.finding import attention_of
from tuner.graph.ops.loops import PlainLoops
from tuner.session.package.attention import print_attention
from tuner.workloads.torch_source.lines import HELPERS, TorchLines, shape_text
from tuner.workloads.torch_source.stages import print_stages
from tuner.workloads.workload import Workload

PRELUDE = f"import torch\n\n\n{HELPERS}"


@dataclass(frozen=True)
class TorchLayer:
    """A function's `text`, the `plan` of its one call, and the stages that make its weights."""

    text: str
    plan: Plan
    prepared: Sequence[Stage]

    @staticmethod
    def of(task: Workload, function: str, channels_last: bool) -> "TorchLayer":
        inputs, outputs, algorithm = task.problem.inputs, task.problem.outputs, task.algorithm
        out = TorchLines(outputs[0].name, algorithm.constants, channels_last)
        out.shapes |= {identifier(t.name): shape_text(t.shape) for t in inputs + outputs}
        if isinstance(algorithm, PlainLoops):
            out.lines, dimensions = [*algorithm.in_torch], tuple[str, ...]()
        elif isinstance(algorithm, Algorithm):
            dimensions, attention = algorithm.dimensions, attention_of(algorithm)
            if not (attention and print_attention(attention, out)):
                print_stages(algorithm, out)
        else:
            raise InputError(
                f"{task.label} cannot run on a device: {algorithm.reason}. Use the CPU."
            )
        body = "\n".join(f"    {line}" for line in out.body())
        prepared = tuple(Tensor.of(stage.buffer) for stage in out.prepared)
        words = set(re.findall(r"\w+", body))
        taken = [t for t in inputs + prepared if identifier(t.name) in words] + [*outputs]
        names = [*(identifier(t.name) for t in taken), *map(size_name, dimensions)]
        empty = f"    if not {identifier(outputs[0].name)}.numel():\n        return"
        call = replace(
            Call.on(function, (t.name for t in taken)), sizes=(*map(dimension, dimensions),)
        )
        text = f"def {function}({', '.join(names)}):\n{empty}\n{body}"
        return TorchLayer(text, Plan(inputs, outputs, (call,), prepared), out.prepared)

    @cached_property
    def function(self) -> Any:
        scope = dict[str, Any]()
        exec(f"{PRELUDE}\n\n\n{self.text}", scope)
        return scope[self.plan.calls[0].kernel]
