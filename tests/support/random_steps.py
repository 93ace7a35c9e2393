"""Random differentiable PyTorch programs, and their passes computed by fused kernels."""

import functools
import itertools
import math
import random

import torch
from torch import nn
from torch.nn import functional

from tuner.training.judging.checking import compute
from tuner.training.kernels.decomposer import Decomposer
from tuner.training.kernels.lowering import lower
from tuner.training.ops import needed_for, views_in, with_views
from tuner.training.recording.capture import capture
from tuner.training.recording.model import TrainingModel
from tuner.training.recording.recorder import Recorder, operator, without_data
from tuner.training.standalone import operators

CORES = 40
_SIZES = (1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16, 31, 39, 40, 41, 65, 67, 96, 130, 200, 331)
_LONG_ROWS = (9001, 20_000, 33_000, 50_021)
_MAX_ELEMENTS = 60_000


class Step(nn.Module):
    """`function` gets a `Draw`. It draws the same each time, and its tensors are the module's."""

    def __init__(self, function, seed=0):
        super().__init__()
        self.function, self.seed = function, seed
        self.forward()

    def forward(self):
        made = self.function(Draw(self))
        return [made] if torch.is_tensor(made) else made


class Draw(random.Random):
    def __init__(self, step):
        super().__init__(step.seed)
        self._step, self._count = step, itertools.count()

    def _held(self, make, learns=False):
        name, seed = f"t{next(self._count)}", self.getrandbits(32)
        if not hasattr(self._step, name):
            made = make(generator=torch.Generator().manual_seed(seed))
            if learns:
                self._step.register_parameter(name, nn.Parameter(made))
            else:
                self._step.register_buffer(name, made)
        return getattr(self._step, name)

    def floats(self, *shape):
        return self._held(lambda **given: torch.randn(shape, **given), learns=True)

    def positives(self, *shape):
        return self._held(lambda **given: torch.rand(shape, **given) + 0.5)

    def integers(self, bound, *shape):
        return self._held(functools.partial(torch.randint, bound, shape))

    def truths(self, *shape):
        return self._held(lambda **given: torch.rand(shape, **given) < 0.4)

    def flag(self):
        return self.random() < 0.5

    def maybe(self, make, *shape):
        return make(*shape) if self.random() < 0.7 else None

    def dim(self, x):
        return self.randrange(-x.dim(), x.dim())

    def dims(self, x):
        return self.sample(range(x.dim()), self.randint(1, x.dim()))

    def within(self, x):
        """A shape that broadcasts to its shape."""
        shape = [n if self.random() < 0.7 else 1 for n in x.shape]
        return shape[self.choice([0, 0, self.randint(0, x.dim())]) :]

    def divisor(self, n):
        return self.choice([each for each in range(1, min(n, 400) + 1) if n % each == 0])


def random_step(seed):
    return Step(_program, seed)


def _program(draw):
    shape = [_MAX_ELEMENTS + 1]
    while math.prod(shape) > _MAX_ELEMENTS:
        shape = [draw.choice(_SIZES) for _ in range(draw.choice([1, 2, 2, 2, 3, 3, 4]))]
    if draw.random() < 0.08:
        shape = [draw.randint(1, 3), draw.choice(_LONG_ROWS)][:: draw.choice([1, 1, -1])]
    values = [draw.floats(*shape)]
    for _ in range(draw.randint(1, 7)):
        x = values[-1] if draw.random() < 0.85 else draw.choice(values)
        x = x if x.dim() else x.unsqueeze(0)
        alike = [each for each in values if each.shape == x.shape]
        other = draw.choice(alike) if alike and draw.flag() else draw.floats(*draw.within(x))
        y = draw.choice(_MOVES)(draw, x, other)
        values.append(y if y.dim() <= 5 and y.numel() <= 4 * _MAX_ELEMENTS else x)
    return [each * 1.5 for each in (values[-1], *draw.sample(values, draw.randint(0, 1)))]


def _unary(draw, x, _):
    simple = [torch.tanh, torch.sigmoid, torch.erf, torch.neg, torch.abs, torch.square, torch.relu]
    simple += [functional.gelu, functional.silu, functional.softplus, functional.leaky_relu]
    simple += [functional.hardtanh, functional.hardswish, functional.elu, functional.mish]
    of_positives = [torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal]
    return draw.choice(
        [
            lambda: draw.choice(simple)(x),
            lambda: draw.choice(simple)(x),
            lambda: draw.choice(of_positives)(x.abs() + 0.5),
            lambda: (x * x + 0.5) ** draw.choice([-2, -1.5, -0.5, 0, 0.5, 1, 1.5, 3]),
            lambda: functional.gelu(x, approximate="tanh"),
            lambda: (-x.abs()).exp(),
            lambda: x.clamp(*draw.choice([(-0.7, 0.6), (None, 0.3), (-0.2, None)])),
            lambda: (2 - x * 3) / 7,
        ]
    )()


def _binary(draw, x, y):
    shape = draw.within(x)
    return draw.choice(
        [
            lambda: draw.choice([torch.add, torch.sub])(x, y, alpha=draw.choice([1, 1, -2.5])),
            lambda: x * y,
            lambda: x / (y * y + 1),
            lambda: draw.choice([torch.maximum, torch.minimum])(x, draw.floats(*shape)),
            lambda: torch.lerp(x, y, draw.choice([0.3, draw.positives(*shape)])),
            lambda: torch.addcmul(x, x, y, value=0.5),
            lambda: torch.addcdiv(y, x, draw.positives(*shape), value=-2),
            lambda: x * draw.truths(*shape) + draw.integers(5, *draw.within(x)),
            lambda: x.clamp(min=draw.floats(*shape)),
            lambda: torch.where(_condition(draw, x), x, y),
            lambda: x.masked_fill(_condition(draw, x), draw.choice([0, -3.0])),
            lambda: x + torch.arange(2, 2 + 3 * x.shape[-1], 3) / x.shape[-1],
        ]
    )()


def _condition(draw, x):
    truths, integers = draw.truths(*draw.within(x)), draw.integers(4, *draw.within(x))
    return draw.choice([truths, ~truths | (x > 0.1), truths & (integers != 2), integers.bool()])


def _reduction(draw, x, _):
    dims, word = draw.dims(x), draw.choice(["sum", "sum", "mean", "mean", "amax", "amin", "var"])
    options = {"correction": int(draw.flag() and x.shape[dims[0]] > 1)} if word == "var" else {}
    if draw.flag():
        return x - getattr(x, word)(dims, keepdim=True, **options)
    return getattr(x, word)(dims, keepdim=draw.flag(), **options)


def _softmax(draw, x, _):
    dim = draw.dim(x)
    if draw.flag():
        return x.log_softmax(dim)
    if draw.flag():
        is_later = (torch.arange(x.shape[dim]) > 0).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
        x = x.masked_fill(draw.truths(*draw.within(x)) & is_later, -math.inf)
    return x.softmax(dim)


def _norm(draw, x, _):
    word = draw.choice(["layer", "rms", "batch", "group"][: 4 if x[0].numel() > 1 else 2])
    shape = x.shape[draw.dim(x) :] if word in ("layer", "rms") else x.shape[1:2]
    weight, bias = draw.maybe(draw.floats, *shape), draw.maybe(draw.floats, *shape)
    if word == "layer":
        return functional.layer_norm(x, shape, weight, bias, 0.01)
    if word == "rms":
        return functional.rms_norm(x, shape, weight, 0.01)
    if word == "group":
        bias = None if weight is None else bias
        return torch.group_norm(x, draw.divisor(*shape), weight, bias, 0.01)
    running, training = (draw.positives(*shape), draw.positives(*shape)), x.numel() > x.shape[1]
    return functional.batch_norm(x, *running, weight, bias, training and draw.flag(), 0.1, 0.01)


def _cross_entropy(draw, x, _):
    classes, rows = (x.shape[1], x.shape[:1] + x.shape[2:]) if x.dim() > 1 else (len(x), ())
    target = draw.integers(classes, *rows)
    ignored = draw.choice([-100, 0]) if classes > 1 and target.numel() > 30 else -100
    reduction = draw.choice(["none", "sum", "mean"])
    if (reduction != "mean" or target.numel() > 30) and draw.flag():
        target = torch.where(draw.truths(*rows), ignored, target)
    options = {"ignore_index": ignored, "label_smoothing": draw.choice([0, 0, 0.1])}
    weight = draw.maybe(draw.positives, classes)
    return functional.cross_entropy(x, target, weight, reduction=reduction, **options)


def _view(draw, x, _):
    dim = draw.dim(x) % x.dim()
    size, start = x.shape[dim], draw.randrange(x.shape[dim])
    kernel = slice(
        draw.choice([0, start]), draw.choice([None, start + 1]), draw.choice([1, 1, 2, 3])
    )
    return draw.choice(
        [
            lambda: x.permute(draw.sample(range(x.dim()), x.dim())),
            lambda: x.transpose(dim, -1).contiguous(),
            lambda: x.unflatten(dim, (draw.divisor(size), -1)),
            lambda: x.flatten(dim),
            lambda: x.reshape(-1, draw.divisor(x.numel())),
            lambda: x[(*[slice(None)] * dim, kernel)],
            lambda: x[(*[slice(None)] * dim, kernel)],
            lambda: x.select(dim, start - size * draw.flag()),
            lambda: x.unsqueeze(dim).expand(*x.shape[:dim], draw.choice([2, 5]), *x.shape[dim:]),
            lambda: sum(x.unbind(dim)[::2]) if size < 7 else x,
            lambda: draw.choice([torch.tril, torch.triu])(torch.atleast_2d(x), draw.randint(-2, 2)),
        ]
    )()


def _join(draw, x, y):
    dim = draw.dim(x)
    return draw.choice(
        [
            lambda: torch.stack([x, y.expand_as(x)], draw.randint(-x.dim() - 1, x.dim())),
            lambda: torch.cat([x, y.expand_as(x).narrow(dim, 0, -(-x.shape[dim] // 3)) * 2], dim),
            lambda: torch.cat([each * -2 for each in x.chunk(draw.randint(2, 3), dim)[::-1]], dim),
        ]
    )()


def _product(draw, x, _):
    depth, columns = x.shape[-1], draw.choice(_SIZES)
    if x.numel() // depth * columns > 4 * _MAX_ELEMENTS or depth > 1000:
        return x
    if x.dim() == 3 and draw.flag():
        b = draw.floats(len(x), columns, depth).mT if draw.flag() else None
        return torch.bmm(x, draw.floats(len(x), depth, columns) if b is None else b) / depth**0.5
    weight, bias = draw.floats(columns, depth), draw.maybe(draw.floats, columns)
    return functional.linear(x, weight, bias) / depth**0.5


_MOVES = [_unary, _binary, _reduction, _view] * 2
_MOVES += [_view, _softmax, _norm, _norm, _cross_entropy, _join, _product]


class Passes:
    """A step's forward and backward pass. Each run of fusible operators is lowered as one."""

    def __init__(self, step):
        self._step, self._free = step, itertools.count()
        self._traced = capture(
            TrainingModel(step, (), operators.mean_square, (), None), self._free
        )[1]
        self._decomposer, self.graph = Decomposer(self._free), self._traced.graph
        generator = torch.Generator().manual_seed(step.seed)
        self._tangents = [torch.randn(v.shape, generator=generator) for v in self.graph.outputs]

    def eager(self, dtype):
        """The outputs, the gradients, and what is changed in place."""
        given = {
            name: each.detach().to(dtype if each.is_floating_point() else each.dtype, copy=True)
            for name, each in self._step.state_dict().items()
        }
        names = {id(each): name for name, each in self._step.state_dict(keep_vars=True).items()}
        inputs = [given[names[id(each)]] for each in self._traced.tensors]
        learning = [x for x, view in zip(inputs, self.graph.gradients, strict=True) if view]
        for each in learning:
            each.requires_grad_()
        outputs = torch.func.functional_call(self._step, given)
        tangents = [each.to(dtype) for each in self._tangents]
        gradients = torch.autograd.grad(outputs, learning, tangents)
        changed = [inputs[at] for at in self.graph.changed]
        return [each.detach() for each in (*outputs, *gradients, *changed)]

    def calls(self, sums_apart=False, cuts=()):
        """Kernels, and the operators that stay. A run also ends before the operators in `cuts`."""
        graph, decomposer, found = self.graph, self._decomposer, []
        self._layouts = graph.layouts
        runs = dict(
            zip(graph.ops, itertools.accumulate(op in cuts for op in graph.ops), strict=True)
        )
        for (stays, _), ops in itertools.groupby(
            graph.ops, lambda op: (bool(decomposer.obstacle(op)), runs[op])
        ):
            ops = list(ops)
            if stays:
                found += ops
                continue
            read = graph.results.union(*(op.reads for op in graph.ops if op not in ops))
            wanted = [buffer for op in ops for buffer in op.writes if buffer in read]
            primitives = [p for op in needed_for(wanted, ops) for p in decomposer.primitives(op)]
            lowered = lower(primitives, wanted, CORES, self._free, sums_apart)
            self._layouts |= lowered.layouts
            found += lowered.kernels
        return found

    def computed(self, calls):
        """As `eager`."""
        graph, memory = self.graph, {}

        def array(buffer):
            if buffer not in memory:
                memory[buffer] = poisoned(self._layouts[buffer].size, self._layouts[buffer].dtype)
            return memory[buffer]

        def tensor(view):
            return array(view.buffer).as_strided(view.shape, view.strides, view.offset)

        given = [*self._traced.tensors, *self._tangents]
        for view, values in zip([*graph.inputs, *graph.tangents], given, strict=True):
            tensor(view).copy_(values.detach())
        for call in calls:
            if not hasattr(call, "name"):
                compute(call, [*map(array, call.buffers)])
                continue
            args, kwargs = with_views((call.args, dict(call.kwargs)), tensor)
            function = vars(operators).get(call.word) if "operators" in call.name else None
            function = torch.clone if call.name == "operators.copy" else function
            made = (function or operator(call.name))(*args, **kwargs)
            for view, each in zip(call.results, made if call.is_listed else [made], strict=False):
                if view:
                    tensor(view).copy_(each)
            memory |= {new.buffer: memory[old] for old, new in call.changes}
        return [*map(tensor, views_in((graph.outputs, graph.gradients, graph.changed)))]

    def check(self, calls):
        """Eager's own rounding tells how well each result is conditioned."""
        results = self.computed(calls), self.eager(torch.float32), self.eager(torch.float64)
        for ours, single, right in zip(*results, strict=True):
            noise, size = (
                float(x.nan_to_num(0, 0, 0).abs().max()) for x in (single - right, right)
            )
            limit = 30 * noise + 2e-4 * size + 1e-4
            torch.testing.assert_close(ours.double(), right, rtol=0, atol=limit, equal_nan=True)


def forward_kernels(function):
    """Those of a function of a `Draw`, none of whose operators stay."""
    step, free = Step(function), itertools.count()
    with torch.no_grad(), without_data(), Recorder(free) as recorder:
        wanted = [recorder.view(each).buffer for each in step()]
    decomposer = Decomposer(free)
    primitives = [p for op in needed_for(wanted, recorder.ops) for p in decomposer.primitives(op)]
    return [kernel.plain for kernel in lower(primitives, wanted, CORES, free).kernels]


def poisoned(size, dtype):
    dtype = getattr(torch, dtype)
    return torch.full((size,), math.nan if dtype.is_floating_point else 90).to(dtype)


def interpreted_as_evaluated(vendor, kernel, launch):
    """The printed kernel writes what `compute` writes, and nothing else."""
    generator, arrays = torch.Generator().manual_seed(0), []
    for number, buffer in kernel.arrays.items():
        size = int(buffer.size)
        if number in kernel.made:
            arrays.append(poisoned(size, buffer.dtype))
        elif buffer.dtype == "float32":
            arrays.append(torch.rand(size, generator=generator) + 0.25)
        else:
            values = torch.randint(2 if buffer.dtype == "int8" else 4, (size,), generator=generator)
            arrays.append(values.to(getattr(torch, buffer.dtype)))
    found = vendor.interpret(kernel, launch, arrays)
    assert not isinstance(found, str), found
    compute(kernel, arrays)
    written, is_whole = found
    assert is_whole
    for at, (places, values) in written.items():
        assert len(places) == sum(map(kernel.group.count, kernel.accesses(at)))
        right = arrays[at][places.copy()]
        limit = 1e-3 * float(right.nan_to_num(0, 0, 0).abs().max()) + 1e-4
        ours = torch.from_numpy(values)
        torch.testing.assert_close(ours, right, rtol=0, atol=limit, equal_nan=True)
