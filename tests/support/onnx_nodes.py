"""ONNX's node tests, read as users' files are and run as compiled kernels.

`python -m tests.support.onnx_nodes [PATTERN]` prints how many are tuned, and why others are not.
"""

import copy
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from nltsp import InputError
from nltsp.ir.dtype import DType
from tests.support.graphs import Compiler, in_numpy
from tuner.importers.files import read_network
from tuner.importers.onnx.evaluators import evaluator

# The tests give these operands as inputs, where real models have constants.
_SHAPE_LIKE = {
    *("shape", "axes", "axis", "starts", "ends", "steps", "pads", "repeats", "split", "depth"),
    *("roi", "scales", "sizes", "size", "output_shape", "image_shape", "block_shape", "K", "cond"),
    *("start", "limit", "delta", "ratio", "training_mode", "position", "count"),
}
_ALL_SHAPE_LIKE = ("ConstantOfShape", "MelWeightMatrix")
# ONNX leaves open what extremes do in their other inputs: filters, places and scales.
_FIRST_ALONE = ("ConvTranspose", "GridSample", "RoiAlign", "QuantizeLinear")
# By a pattern of names, the kinds of input on which no reference can be trusted.
_NO_REFERENCE = {
    # ONNX does not say whether a weight of zero, or a mask, takes a NaN or an infinity.
    "resize|upsample|gridsample_reflection|roialign_mode_max": ("NaN", "infinite"),
    "attention.*(causal|mask|pad|window)": ("NaN", "infinite"),
    # Nor what integer a NaN becomes, or one that is out of range.
    "dynamicquantizelinear": ("NaN", "infinite"),
    "pack|pow_types_u?int": ("huge",),
    # ONNX Runtime lacks these. The evaluator pads with NaN, and overflows before it saturates.
    "averagepool_1d_dilations_same": ("NaN",),
    "_quantizelinear": ("huge", "NaN", "infinite"),
}
# It counts what overhangs the padding, unlike ONNX Runtime and PyTorch. We follow those.
_DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
_CAUSES = {
    "a type that stages lack": r"type|is (string|not a tensor)|Use one of|bits of",
    "an empty tensor": r"empty",
    "an operator of another domain": r"standard operators",
    "random numbers": r"random",
    "a loop or a recurrent layer": r"loop|recurrent",
    "a shape that depends on the data": r"depends on the",
    "an operator that is not read": r"cannot be tuned yet|it sorts",
}
_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    model: onnx.ModelProto
    inputs: dict
    expected: list
    has_floor: bool


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _shape_like(model):
    for node in (node for node in model.graph.node if not node.domain):
        formals = onnx.defs.get_schema(node.op_type, model.opset_import[0].version).inputs
        for formal, name in zip(formals, node.input, strict=False):
            is_mask = (node.op_type, formal.name) == ("Compress", "condition")
            is_key = (node.op_type, formal.name) == ("Attention", "K")
            if (
                is_mask
                or node.op_type in _ALL_SHAPE_LIKE
                or (formal.name in _SHAPE_LIKE and not is_key)
            ):
                yield name


@cache
def _published():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return {test.name: test for test in collect_testcases()}


@cache
def cases(has_constants=True):
    """By name. Those that end in `expanded` have an operator's defining function in its place.

    If they `has_constants`, the operands that decide a shape are no longer inputs.
    """
    tests, found = _published(), {}
    for name, test in tests.items():
        plain = tests.get(name.partition("_expanded")[0], test).model
        model, (given, expected) = copy.deepcopy(test.model), test.data_sets[0]
        inputs = {each.name: _array(x) for each, x in zip(model.graph.input, given, strict=True)}
        for fixed in sorted({*_shape_like(plain)} & inputs.keys()) if has_constants else ():
            if isinstance(inputs[fixed], np.ndarray):
                model.graph.initializer.append(numpy_helper.from_array(inputs.pop(fixed), fixed))
        operator = plain.graph.node[0].op_type
        found[name] = Case(name, operator, model, inputs, [*map(_array, expected)], bool(test.atol))
    return found


def _agrees(ours, right, strictness, has_floor):
    if (limit := _TOLERANCES.get(right.dtype.name)) is None:
        return ours == right
    least = 1e-7 if right.dtype == "float16" else 1e-37
    ours, right, limit = ours.astype("f8"), right.astype("f8"), max(limit, strictness)
    sizes = np.abs(right[np.isfinite(right) & (right != 0)])
    # A sum that nearly cancels is only as exact as its neighbours.
    floor = min(sizes.mean(), 4 * np.median(sizes)) if sizes.size and has_floor else 0
    with np.errstate(all="ignore"):
        return np.isclose(ours, right, limit, limit * floor + least, equal_nan=True)


def difference(results, *references, limit=0, has_floor=True):
    """None if each element is that of one of the references. `limit` loosens the comparison."""
    for at, (ours, *rights) in enumerate(zip(results, *references, strict=True)):
        first = rights[0]
        if (ours.dtype, ours.shape) != (first.dtype, first.shape):
            return f"output {at} is {ours.dtype} {ours.shape}, not {first.dtype} {first.shape}"
        each = [_agrees(ours, y, limit, has_floor) for y in rights if y.shape == ours.shape]
        if (wrong := ~np.any(each, axis=0)).any():
            return f"output {at} has {ours[wrong][:4]}, not {first[wrong][:4]}"
    return None


def _floats(x, kind, rng):
    noise = rng.standard_normal(x.shape)
    scale = 100 if x.dtype == "float16" else 1e10
    few = rng.random(x.shape) <= max(1 / x.size, 0.02)
    drawn = {
        "ties": rng.integers(-2, 3, x.shape) / 2,
        "huge": noise * scale,
        "tiny": noise / scale,
        "NaN": np.where(few, np.nan, noise),
        "infinite": np.where(few, np.copysign(np.inf, noise), noise),
    }
    return np.asarray(drawn[kind]).astype(DType(x.dtype.name).numpy)


def _integers(x, kind, rng):
    if x.dtype == bool:
        return np.asarray(rng.random(x.shape) < 0.5)
    low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    pool = [1, 2] if kind == "ties" else [low or 3, low + 1, high, high - 1, -2 if low else 1, 7]
    return np.asarray(rng.choice(np.array(pool, x.dtype), x.shape))


def extremes(case):
    """Inputs of the same shapes, with their kind. Integers beside floats are indices, and stay."""
    rng, given = np.random.default_rng(0), [*case.inputs.values()]
    if not any(x.dtype.name in _TOLERANCES for x in given):
        for kind in ("ties", "huge") if given else ():
            yield kind, [_integers(x, kind, rng) for x in given]
        return
    for kind in ("ties", "huge", "tiny", "NaN", "infinite"):
        inputs = [*given]
        for at, x in enumerate(given[:1] if case.operator in _FIRST_ALONE else given):
            if x.dtype.name in _TOLERANCES:
                inputs[at] = _floats(x, kind, rng)
        yield kind, inputs


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except InputError:
        return None


def _second_opinion(case, inputs):
    try:
        return [evaluator(case.model)(dict(zip(case.inputs, inputs, strict=True)))]
    except Exception:
        return []


def _faults(case, original, network):
    given = [*case.inputs.values()]
    expected = original.run(*given) if case.name == _DISPUTED else case.expected
    # The function that defines an operator may itself be less exact than the test expects.
    others = _second_opinion(case, given) if "_expanded" in case.name else []
    if found := difference(
        network(*given), expected, *others, limit=1e-3, has_floor=case.has_floor
    ):
        yield f"on its own inputs, {found}"
    left = {k for name, kinds in _NO_REFERENCE.items() if re.search(name, case.name) for k in kinds}
    for kind, inputs in (pair for pair in extremes(case) if pair[0] not in left):
        ours, right = _attempt(network, *inputs), _attempt(original.run, *inputs)
        if ours is None or right is None:
            if ours is not right:
                yield f"on {kind} inputs, only {'we' if right else 'the original'} fails"
        elif difference(ours, right):
            others = _second_opinion(case, inputs)
            others += [original.wide(*inputs)] if original.wide else []
            if found := difference(ours, right, *others):
                yield f"on {kind} inputs, {found}"


def outcome(case, compiler, folder):
    """The cause of its refusal or None, and what it gets wrong. It is read with harmless inputs."""
    onnx.save(case.model, path := Path(folder, "node.onnx"))
    shapes = {
        name: x.shape for name, x in case.inputs.items() if getattr(x, "shape", ()) and x.size
    }
    try:
        original = read_network(path, shapes, None, 0, 1)
    except InputError as error:
        text = str(error).replace(str(path), "")
        text = re.sub(r"'.*?'", "", text.splitlines()[1]) if "\n" in text else text
        cause = next((cause for cause, words in _CAUSES.items() if re.search(words, text)), None)
        return (cause, []) if cause else ("another cause", [text])
    return None, [*_faults(case, original, compiler(original.graph))]


def _with_ranges(case, path):
    """The case with a symbol for each of its extents that can be one, or None if none can."""
    extents = {n for x in case.inputs.values() for n in getattr(x, "shape", ()) if n > 1}
    while extents:
        model = copy.deepcopy(case.model)
        for value in (each for each in model.graph.input if each.name in case.inputs):
            for dim in (d for d in value.type.tensor_type.shape.dim if d.dim_value in extents):
                dim.dim_param = f"n{dim.dim_value}"
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")
        onnx.save(model, path)
        try:
            return read_network(path, {f"n{n}": range(1, n + 9) for n in extents}, None, 0, 1)
        except InputError as error:
            if not (named := re.search(r"(?:so give|fixed size for) n(\d+)", str(error))):
                return None
            extents.remove(int(named[1]))
    return None


def ranged_outcome(case, folder):
    """Whether it is read with ranges, and what it then gets wrong at several sizes."""
    if (original := _with_ranges(case, Path(folder, "node.onnx"))) is None:
        return False, []
    ranges, network, given = (
        original.graph.ranges,
        in_numpy(original.graph),
        [*case.inputs.values()],
    )
    own = {name: int(name[1:]) for name in ranges.names}
    original, faults = replace(original, examples=tuple(given), point=own), []
    for point in (own, *ranges.sample(5)):
        inputs = original.at(point).examples
        ours, right = _attempt(network, *inputs), _attempt(original.run, *inputs)
        if ours is None and right is not None:
            faults.append(f"at {point}, only we fail")
        elif ours and right and difference(ours, right, limit=1e-3):
            others = _second_opinion(case, inputs)
            faults += [
                f"at {point}, {d}" for d in [difference(ours, right, *others, limit=1e-3)] if d
            ]
    return True, faults


def main(pattern=""):
    operators, counts = defaultdict(set), Counter()
    with tempfile.TemporaryDirectory() as folder:
        compiler = Compiler(Path(folder))
        for case in (case for name, case in cases().items() if re.search(pattern, name)):
            cause, faults = outcome(case, compiler, folder)
            for fault in faults:
                print(f"{case.name}: {fault}", flush=True)
            verdict = "wrong" if faults else f"refused for {cause}" if cause else "tuned"
            counts[verdict] += 1
            operators[verdict] |= {case.operator} if cause or faults else set()
    for verdict, count in counts.most_common():
        print(f"{count:5} {verdict}  {' '.join(sorted(operators[verdict]))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
