"""Read a SPEC: an operator's name, with `key=value` pairs that override its defaults."""

import re
import unicodedata
from dataclasses import replace
from functools import partial

from nltsp.errors import InputError, TuningError, byte_size, unknown
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import Point, dimension, varies
from nltsp.runtime.ranges import Range, Ranges
from tuner.workloads.faults import definition_faults
from tuner.workloads.operators import (
    attention,
    conv,
    conv_gradients,
    conv_transpose,
    matmul,
    pool,
    rowwise,
)
from tuner.workloads.workload import Operator, Workload, needed_bytes, with_nothing_empty

# A new file in `operators` is added to this list of modules.
OPERATORS = {
    operator.name: operator
    for module in (conv, conv_gradients, conv_transpose, matmul, pool, rowwise, attention)
    for operator in module.OPERATORS
}
DTYPES = ("float32", "float16", "bfloat16", "float64", "int32", "int8")
MAX_SPEC_LENGTH = 1000
_MAX_SIZE = 2**31 - 1
_MAY_BE_ZERO = ("pad", "output_pad")
_ALIASES = {
    "dtype": {
        **dict.fromkeys(["fp32", "f32"], "float32"),
        **dict.fromkeys(["fp16", "f16", "half"], "float16"),
        **dict.fromkeys(["fp64", "f64", "double"], "float64"),
        "bf16": "bfloat16",
        **dict.fromkeys(["i8", "s8"], "int8"),
    },
    **{key: {"true": "1", "false": "0"} for key in ("bias", "causal")},
    "layout": {"nwc": "nhwc", "ndhwc": "nhwc", "ncw": "nchw", "ncdhw": "nchw"},
}


def parse_spec(spec: str, dtype: str = "float32", memory_bytes: int | None = None) -> Workload:
    """The workload that a SPEC names, in `dtype` unless the SPEC gives a type.

    A size may be a range, as in `m=1..512`. A workload that needs more than `memory_bytes`, at the
    top of any ranges, is refused.
    """
    if len(spec) > MAX_SPEC_LENGTH:
        raise InputError(
            f"the workload is over {MAX_SPEC_LENGTH} characters long. Give a name and its sizes."
        )
    text = re.sub(r"\s*=\s*", "=", unicodedata.normalize("NFKC", spec).lower().strip())
    name, *pairs = [word for word in re.split(r"[\s:,;]+", text) if word] or [""]
    if name not in OPERATORS:
        raise unknown("workload", name, OPERATORS)
    operator, given = OPERATORS[name], _pairs(OPERATORS[name], pairs)
    options = {**operator.options, "dtype": tuple(dict.fromkeys([dtype, *DTYPES]))}
    words = {key: given.pop(key, choices[0]) for key, choices in options.items()}
    for key, word in words.items():
        if word not in options[key]:
            raise unknown(key, word, options[key])
    ranges = [
        _range(operator, key, given[key]) for key in operator.sizes if ".." in given.get(key, "")
    ]
    given |= {each.name: str(each.most) for each in ranges}
    sizes = {key: _size(key, value) for key, value in given.items()}
    workload = _define(operator, sizes, words, dtype)
    if memory_bytes is not None and (needed := _needed_bytes(operator, workload)) > memory_bytes:
        raise InputError(
            f"{_culprits(operator, sizes, words)}: the arrays need {byte_size(needed)}, and "
            f"{byte_size(memory_bytes)} of memory is free. Tune a smaller size."
        )
    return _general(operator, Ranges((*ranges,)), sizes, words, dtype) if ranges else workload


def keys_of(spec: str) -> tuple[str, dict[str, str]]:
    """The name and the pairs of a SPEC as workloads and records spell it."""
    name, _, pairs = spec.partition(":")
    return name, {key: value for key, _, value in (p.partition("=") for p in pairs.split(","))}


def _pairs(operator: Operator, pairs: list[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not key:
            example = ",".join(f"{k}={v}" for k, v in list(operator.sizes.items())[:2])
            raise InputError(
                f"{pair!r} is not a key=value pair. Write, for example, {operator.name}:{example}"
            )
        if key not in (keys := [*operator.sizes, *operator.options, "dtype"]):
            raise unknown(f"{operator.name} key", key, keys)
        value = _ALIASES.get(key, {}).get(value, value)
        if given.setdefault(key, value) != value:
            raise InputError(
                f"{key}={given[key]} and {key}={value} contradict each other. Give {key} once."
            )
    return given


def _size(key: str, value: str) -> int:
    least = 0 if key in _MAY_BE_ZERO else 1
    if not re.fullmatch(r"\+?[0-9]+", value) or not least <= int(value) <= _MAX_SIZE:
        raise InputError(
            f"{key}={value} is impossible. Give a whole number from {least} to {_MAX_SIZE}."
        )
    return int(value)


def _range(operator: Operator, key: str, value: str) -> Range:
    if key in operator.fixed:
        free = ", ".join(each for each in operator.sizes if each not in operator.fixed)
        raise InputError(
            f"{key}={value} is impossible, because {key} shapes the window, the filters or the "
            f"heads of {operator.name}. Give one size. These may be ranges: {free}."
        )
    least, most = (_size(key, end) for end in value.split("..", 1))
    if least > most:
        raise InputError(f"{key}={least}..{most} is empty. Give the smaller size first.")
    return Range(key, least, most)


def _define(
    operator: Operator, given: dict[str, int], words: dict[str, str], usual_dtype: str = ""
) -> Workload:
    known = {key: value for key, value in operator.sizes.items() if value is not None}
    defaults = known | operator.derive(known | given)
    sizes = {key: (defaults | given)[key] for key in operator.sizes}
    # An option at its default is left out, so that adding one changes no workload's name.
    chosen = {
        key: words[key] for key, choices in operator.options.items() if words[key] != choices[0]
    }
    named = {k: n for k, n in sizes.items() if k not in operator.optional or n != defaults[k]}
    pairs = ",".join(
        f"{key}={value}" for key, value in {**named, **chosen, "dtype": words["dtype"]}.items()
    )
    changed = [f"{key}{value}" for key, value in sizes.items() if value != defaults[key]]
    changed += [key if word == "1" else word for key, word in chosen.items()]
    if words["dtype"] != usual_dtype:
        changed.append(words["dtype"])
    label = "-".join([operator.name, *changed])
    dtype = DType(words["dtype"])
    algorithm, problem, in_torch = operator.define(**sizes, **words | {"dtype": dtype})
    # It is not an `InputError`, because no other SPEC would mend it.
    if not algorithm.dimensions and (fault := next(definition_faults(algorithm, problem), None)):
        raise TuningError(f"{operator.name} is defined wrongly: {fault}. Mend its definition.")
    return Workload.of(f"{operator.name}:{pairs}", label, algorithm, problem, in_torch)


def _general(
    operator: Operator, ranges: Ranges, top: dict[str, int], words: dict[str, str], usual_dtype: str
) -> Workload:
    """The workload for any sizes of the keys in `ranges`. `top` has the largest of each."""
    _define(operator, top | {each.name: each.least for each in ranges.each}, words)
    named = _define(operator, top, words, usual_dtype)
    whole = _define(operator, top | {name: dimension(name) for name in ranges.names}, words)
    inputs, spec, label = whole.problem.inputs, named.spec, named.label
    # Weights are packed once, for one shape. If their shape varies, they are inputs like any other.
    has_weights = not any(varies(t.size) for t in inputs if t.name in whole.problem.constants)
    extents = ((t.name, extent) for t in inputs + whole.problem.outputs for extent in t.shape)
    ranges = with_nothing_empty(ranges, inputs, extents)
    for each in ranges.each:
        spec = re.sub(rf"\b{each.name}={each.most}\b", str(each), spec)
        label += f"-{each.name * (len(ranges.each) > 1)}from{each.least}"
    whole = whole if has_weights else _without_weights(whole)
    sized = partial(_at, operator, top, words, has_weights)
    return replace(whole, spec=spec, label=label, sized=sized, ranges=ranges)


def _at(
    operator: Operator,
    sizes: dict[str, int],
    words: dict[str, str],
    has_weights: bool,
    point: Point,
) -> Workload:
    """A general workload at one size. Its SPEC says that its programs take others too."""
    fixed = _define(operator, {**sizes, **point}, words)
    fixed = fixed if has_weights else _without_weights(fixed)
    return replace(fixed, spec=f"{fixed.spec},ranged={'+'.join(point)}")


def _without_weights(workload: Workload) -> Workload:
    assert isinstance(workload.algorithm, Algorithm)
    algorithm = replace(workload.algorithm, constants=frozenset())
    return replace(workload, algorithm=algorithm, problem=replace(workload.problem, constants=()))


def _needed_bytes(operator: Operator, workload: Workload) -> int:
    if operator.holds_stages:
        return needed_bytes(workload.algorithm)
    return 2 * workload.problem.size_bytes


def _culprits(operator: Operator, sizes: dict[str, int], words: dict[str, str]) -> str:
    """The given pairs that each at least double the memory needed, the worst first."""
    needed, growth = _needed_bytes(operator, _define(operator, sizes, words)), {}
    for key in sizes:
        others = {other: value for other, value in sizes.items() if other != key}
        try:
            growth[key] = needed / _needed_bytes(operator, _define(operator, others, words))
        except InputError:
            growth[key] = sizes[key] / (operator.sizes[key] or 1)
    worst = sorted(sizes, key=lambda key: -growth[key])
    blamed = [key for key in worst if growth[key] >= 2] or worst
    return ", ".join(f"{key}={sizes[key]}" for key in blamed) or operator.name


def listing() -> str:
    """Every operator with its defaults, its arguments and its options, for `--list`."""
    lines = []
    for name, operator in OPERATORS.items():
        options = "".join(f"; {key}={'|'.join(words)}" for key, words in operator.options.items())
        options += "".join(f"; {key}={operator.sizes[key]}" for key in operator.optional)
        lines += [parse_spec(name).spec.rpartition(",")[0], f"    {operator.arguments}{options}"]
    return "\n".join(
        [*lines, f"Each also takes dtype={'|'.join(DTYPES)}; integers for sums of products only."]
    )
