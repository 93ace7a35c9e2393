"""Write an exported NPU kernel: a script with its source, a torch operator, and a self-test."""

import inspect
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from measure.ascend.npu import events, repeats
from measure.checks.verify import error_limit
from measure.workers.remote import MANY_LAUNCHES
from nltsp.codegen.triton.source import module_text, shape_text, size_lines
from nltsp.codegen.triton.values import identifier
from nltsp.ir.nest import Nest
from nltsp.ir.sizes import size_name, value_at
from nltsp.ir.target import Target
from nltsp.runtime.arrays import Tensor
from tuner.backends.exported import MARK
from tuner.workloads.workload import Workload

_COPIED = repeats.marked_launch, repeats.differing, events.device_times_us, events.wall_time_us
_HEADER = '''"""Triton-Ascend kernels for the {device}, {mark}.

{about}

Call `launch`, or the torch operator that `register` returns. Run as a script on an NPU, the file
checks itself over many launches, and times itself beside torch_npu.
"""

import functools
import inspect
import math
import os
import statistics
import time

if __name__ == "__main__":  # These would make the check or the times untrue.
    for variable in """
{disturbing}
    """.split():
        os.environ.pop(variable, None)

'''
_REST = '''

def without_a_gradient(plain):
    """A backward pass through a result raises, where it would take the result for a constant."""

    @functools.wraps(plain)
    def call(*inputs, **named):
        inputs = inspect.signature(plain).bind(*inputs, **named).args if named else inputs
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in inputs)):
            return plain(*inputs)

        class Kernel(torch.autograd.Function):
            forward = staticmethod(lambda context, *inputs: plain(*inputs))

            @staticmethod
            def backward(context, *gradients):
                raise RuntimeError("this kernel has no gradient: detach its inputs")

        return Kernel.apply(*inputs)

    return call


launch = without_a_gradient(launch)


def register(name="nltsp::{name}"):
    """Make `launch` a torch operator, which torch.compile can trace. It has no gradient."""
    custom = torch.library.custom_op(name, launch, mutates_args=(), schema="{schema}")

    @custom.register_fake
    def _({names}):
        {fake}

    return custom


{operator}


MARGIN_BYTES = {margin}


{copies}

def main():
    import torch_npu  # noqa: F401

    torch.manual_seed(0)
    right = True
    for {cases}:
        inputs = [{inputs}]
        expected = operator(*(each.{widest}() for each in inputs))()
        inputs = [each.npu() for each in inputs]
        results, arrays = marked_launch(globals(), inputs)
        pairs = zip(results, expected if isinstance(expected, tuple) else (expected,))
        pairs = [(a.cpu().double(), b.double()) for a, b in pairs]
        errors = [float((a - b).abs().max() / b.abs().max().clamp(min=1e-30)) for a, b in pairs]
        repeats = 1 if INTERPRETED else {repeats}
        others = differing(globals(), inputs, arrays, repeats)
        calls = functools.partial(launch, *inputs), operator(*{for_torch})
        ours, theirs = (statistics.median(device_times_us(call, 9)) for call in calls)
        walls = [wall_time_us(call) for call in calls]
        others += differing(globals(), inputs, arrays, repeats)
        right &= (agrees := not others and all(error <= {limit:g} for error in errors))
        print(
            f"{label}{{'right' if agrees else 'WRONG'}}, error {{max(errors):.1e}}; "
            f"{{others}} of {{2 * repeats}} more launches differ\\n"
            f"  on the device: {{ours:.1f}} us, and torch_npu {{theirs:.1f}} us: "
            f"{{theirs / ours:.2f}} times as fast\\n"
            f"  a call from Python: {{walls[0]:.1f}} us, and torch_npu {{walls[1]:.1f}} us: "
            f"{{walls[1] / walls[0]:.2f}} times as fast"
        )
    return 0 if right else 1


if __name__ == "__main__":
    raise SystemExit(main())
'''


def script_text(
    branches: Sequence[tuple[Nest, tuple[int, ...]]],
    workload: Workload,
    target: Target,
    about: Sequence[str],
    operator: str,
) -> str:
    """The script's source.

    `about` are lines for its docstring, and `operator` is the workload's source in torch.
    """
    problem, ranges = workload.problem, workload.ranges
    names = [identifier(tensor.name) for tensor in problem.inputs]
    results = ", ".join(["Tensor"] * len(problem.outputs))
    fakes = [
        f"{names[0]}.new_empty({shape_text(t)}, dtype=torch.{t.dtype})" for t in problem.outputs
    ]
    inputs = [f"{_drawn(t, problem.positive)}.to(torch.{t.dtype})" for t in problem.inputs]
    # PyTorch multiplies no integers on an NPU, so a named operator is timed in half precision.
    is_whole = workload.in_torch is not None and problem.inputs[0].dtype.is_integer
    # The self-test takes both ends of the ranges, and a size for each schedule.
    points = ranges.points[:2] + [
        point
        for _, when in branches
        for point in [p for p in ranges.points if all(value_at(m, p) >= 0 for m in when)][-1:]
    ]
    sizes = ", ".join(map(size_name, ranges.names))
    cases = sorted({tuple(point.values()) for point in points})
    rest = _REST.format(
        name=re.sub(r"\W", "_", workload.label),
        schema=f"({', '.join(f'Tensor {each}' for each in names)}) -> "
        + (f"({results})" if len(fakes) > 1 else results),
        names=", ".join(names),
        fake="\n        ".join([*size_lines(problem.inputs, ranges), f"return {', '.join(fakes)}"]),
        operator=operator,
        margin=repeats.MARGIN_BYTES,
        copies="\n\n".join(map(_plain, _COPIED)),
        repeats=MANY_LAUNCHES // 2,
        cases=f"({sizes},) in {cases}" if ranges else "_ in range(1)",
        inputs="".join(f"\n            {each}," for each in inputs) + "\n        ",
        limit=max(error_limit(tensor.dtype, problem.precision) for tensor in problem.outputs),
        widest="float" if all(tensor.dtype.is_float for tensor in problem.inputs) else "double",
        for_torch="[each.half() for each in inputs]" if is_whole else "inputs",
        label="".join(f"{name}={{{size_name(name)}}}: " for name in ranges.names),
    )
    disturbing = textwrap.indent(textwrap.fill(events.DISTURBING, 90), " " * 8)
    header = _HEADER.format(
        device=target.device, mark=MARK, about="\n".join(about), disturbing=disturbing
    )
    kernels = module_text(branches, problem.inputs, problem.outputs, target, ranges)
    return header + kernels.removeprefix("import os\n\n") + rest


def _drawn(tensor: Tensor, is_positive: bool) -> str:
    """The source of random values. Wide integers are small, so that they may be indices."""
    shape = shape_text(tensor)
    if tensor.dtype.is_float:
        return f"torch.rand({shape}).mul(0.8).add(0.1)" if is_positive else f"torch.randn({shape})"
    low, high = (tensor.dtype.least, tensor.dtype.most) if tensor.dtype.bits == 8 else (0, 1)
    return f"torch.randint({1 if is_positive else low}, {high + 1}, {shape})"


def _plain(function: Any) -> str:
    """A function's source for the script, without type annotations and its import of torch."""
    text = re.sub(r"    import torch\n(\n(?!    def))?", "", inspect.getsource(function))
    return re.sub(r"  # type: .*|: Callable\[\[\], object\]|(:| ->) Any", "", text)
