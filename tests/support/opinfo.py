"""Try the ATen reader on PyTorch's own samples of its operators, and on the same made extreme.

`python -m tests.support.opinfo [operator ...]` prints the counts, and each sample that is wrong.
"""

import sys
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from nltsp import InputError
from nltsp.runtime.torch_arrays import array_of
from tests.support.graphs import Compiler, in_numpy
from tuner.importers import aten
from tuner.importers.aten.decompositions import quietly
from tuner.importers.aten.tensors import dtype_name

DTYPES = [getattr(torch, name) for name in ("float32", "float16", "bfloat16")]
DTYPES += [torch.int64, torch.int32, torch.uint8, torch.bool]
LIMITS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# Their results are whatever the memory held, or they have no kernel for the CPU.
UNDEFINED = ("empty", "new_empty", "jiterator", "resize")

# PyTorch's kernels disagree on filters and grids that are not finite, and on any such attention.
FINITE_WEIGHTS = ("nn.functional.conv", "nn.functional.grid_sample", "grid_sampler")
ALL_FINITE = ("nn.functional.scaled_dot_product_attention",)
# Whether a norm or an interpolation of an infinity is a NaN hangs on the order of operations.
NAN_FOR_INFINITY = ("var_mean", "std_mean", "native_", "_upsample", "nn.functional.upsample")
NAN_FOR_INFINITY += ("nn.functional.interpolate", "_native_", "_batch_norm")
NAN_FOR_INFINITY += tuple(f"nn.functional.{kind}_norm" for kind in ("batch", "group", "instance"))


def operators():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.full_name: op for op in op_db if not op.name.startswith(UNDEFINED)}


def cases(op, dtype):
    """Each sample as a function of its tensors, and those."""
    if dtype not in op.supported_dtypes("cpu"):
        return
    torch.manual_seed(0)
    for sample in op.sample_inputs("cpu", dtype):
        leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def function(*tensors, leaves=leaves, structure=structure, places=places):
            given = dict(zip(places, tensors, strict=True))
            filled = [given.get(at, leaf) for at, leaf in enumerate(leaves)]
            first, args, kwargs = pytree.tree_unflatten(filled, structure)
            results = pytree.tree_leaves(op.op(first, *args, **kwargs))
            return [each for each in results if isinstance(each, torch.Tensor)]

        yield function, [leaves[at] for at in places]


def extreme(tensor, rng, finite, alone=False):
    """A third of its elements are the hardest of their type, and others are ties."""
    if tensor.dtype is torch.bool:
        hard = [False, True]
    elif tensor.is_floating_point():
        ends = torch.finfo(tensor.dtype)
        hard = [0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 1e-8, -1e-8, 100.0, -100.0]
        hard += [ends.max**0.25] * alone
        hard = hard if finite else [0.0, 1.0, np.inf, -np.inf, -np.inf, np.nan]
    else:
        ends = torch.iinfo(tensor.dtype)
        hard = [ends.max, ends.max - 1, ends.min, ends.min + 1, min(2**32 + 1, ends.max // 3)]
        hard = [1, 2, 3, 100] + [-1, -7] * (ends.min < 0) if finite else [*hard, 0]
    picked = torch.tensor(hard, dtype=tensor.dtype)[rng.integers(len(hard), size=tensor.numel())]
    chosen = torch.from_numpy(np.asarray(rng.random(tuple(tensor.shape)) < 0.35))
    return torch.empty_like(tensor).copy_(torch.where(chosen, picked.view(tensor.shape), tensor))


def eagerly(function, tensors):
    """None if PyTorch raises."""
    try:
        return function(*(x.clone() for x in tensors))
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None


def _close(ours, right, limit, name):
    ours, right = (np.asarray(x, np.float64) for x in (ours, right))
    finite = np.abs(right[np.isfinite(right)])
    typical = np.median(finite[finite > 0]) if finite.any() else 1
    typical = max(typical, name.endswith("kl_div"))  # It is what is left of terms near 1.
    near = np.abs(ours - right) <= limit * (np.abs(right) + typical) + 1e-37
    is_lost = (lambda x: ~np.isfinite(x)) if name.startswith(NAN_FOR_INFINITY) else np.isnan
    return (near & np.isfinite(right)) | (ours == right) | (is_lost(ours) & is_lost(right))


def difference(name, function, tensors, ours, right):
    """Floats may be near PyTorch's result in their own type, or near its result in a wider one."""
    references = [right]
    coarsest = max(LIMITS.get(x.dtype, 0) for x in (*tensors, *right))
    coarsest = max(coarsest, 1e-3 * ("grid_sample" in name))  # Its places are rounded.
    for at, result in enumerate(ours):
        true = array_of(right[at])
        if (result.dtype, result.shape) != (true.dtype, true.shape):
            return f"{result.dtype}{result.shape} for {true.dtype}{true.shape}"
        is_float = right[at].is_floating_point()
        agrees = _close(result, true, coarsest, name) if is_float else result == true
        if is_float and not agrees.all() and len(references) == 1:
            for wide in (torch.float32, torch.float64):
                widened = [x.to(wide) if x.is_floating_point() else x for x in tensors]
                references += filter(None, [eagerly(function, widened)])
        for other in references[1:] if is_float else ():
            agrees |= _close(result, array_of(other[at].to(right[at].dtype)), coarsest, name)
        if not agrees.all():
            place = np.flatnonzero(~agrees)[0]
            return f"output {at} has {result.flat[place]} for {true.flat[place]} at {place}"
    return None


def traced(function, tensors, as_exported):
    """`torch.export` keeps the operators that are made of others, and `torch.compile` does not."""
    copies = [x.clone() for x in tensors]
    if as_exported:
        module = make_fx(function, tracing_mode="fake", pre_dispatch=True)(*copies)
        schemas = [getattr(node.target, "_schema", None) for node in module.graph.nodes]
        if not any(schema and schema.is_mutable for schema in schemas):
            return module
    return make_fx(dispatch_functionalize(function), tracing_mode="fake")(*copies)


def outcome(name, function, tensors, dtype, runner, seed):
    """Tuned, or else why not. Anything that starts with `wrong` is a fault."""
    if any(x.layout is not torch.strided or x.is_complex() for x in tensors):
        return "left"
    tensors = [x.clone() for x in tensors]
    if not (right := eagerly(function, tensors)) or not all(x.numel() for x in right):
        return "nothing to compute"
    try:
        module = traced(function, tensors, as_exported=seed % 2 or name.endswith("one_hot"))
    except Exception:
        return "PyTorch cannot trace it"
    try:
        inputs = {node.name: node for node in module.graph.find_nodes(op="placeholder")}
        module.graph.eliminate_dead_code()
        run = runner(aten.read(module, inputs, {}))
    except InputError:
        return "left"
    rng, trials = np.random.default_rng(seed), [tensors]
    # In a mean of terms near ±2⁶³, the order of the sum decides what is left.
    is_mild = name in ALL_FINITE or ("poisson" in name and dtype is torch.int64)
    for finite in (True, is_mild):
        hard = [
            extreme(x, rng, finite, not tensors[1:]) if x.dtype is dtype else x for x in tensors
        ]
        trials.append(hard[:1] + tensors[1:] if name.startswith(FINITE_WEIGHTS) else hard)
    if any(x.dtype is torch.int64 for x in tensors[1:]) and not is_mild:
        trials.append(
            [x if x.dtype is not torch.int64 else extreme(x, rng, False) for x in tensors]
        )
    for kind, given in zip(("as given", "large", "extreme", "indices"), trials, strict=False):
        right = eagerly(function, given)
        try:
            ours = run(*map(array_of, given))
        except InputError:
            ours = None
        if (ours is None) != (right is None):
            return f"wrong, {kind}: only {'we raise' if right else 'PyTorch raises'}"
        if right and (fault := difference(name, function, given, ours, right)):
            return f"wrong, {kind}: {fault}"
    return "tuned"


@contextmanager
def on_one_thread():
    """Where indices repeat, PyTorch's threads race in `max_unpool`. On one, the later wins."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def outcomes(op, dtypes, compiler, most=None):
    """Of all samples or so many, with descriptions. The first that is tuned is compiled."""
    with quietly(), np.errstate(all="ignore"), torch.no_grad(), on_one_thread():
        for dtype in dtypes:
            is_built, samples = False, [*enumerate(cases(op, dtype))]
            every = len(samples) // most + 1 if most else 1
            for at, (function, tensors) in samples[::every]:
                runner, seed = in_numpy if is_built else compiler, at // every + DTYPES.index(dtype)
                found = outcome(op.name, function, tensors, dtype, runner, seed)
                is_built |= found == "tuned" and any(x.numel() > 4 for x in tensors)
                shapes = [[*x.shape] for x in tensors]
                yield found, f"{op.full_name} {dtype_name(dtype)} #{at} {shapes}"


if __name__ == "__main__":
    known, counts = operators(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        compiler = Compiler(Path(folder))
        for name in sys.argv[1:] or known:
            for found, sample in outcomes(known[name], DTYPES, compiler):
                counts[found.partition(",")[0]] += 1
                if found.startswith("wrong"):
                    print(sample, found)
    print(dict(counts))
