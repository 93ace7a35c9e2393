"""`Options`: every option of the commands and of the library, each declared once.

The commands' arguments, the keywords of `autotune`, `TunePass`, `torch.compile` and `fuse_step`,
their checks and their help all follow from the declarations. `--help` imports this module, so it
imports next to nothing: even `dataclasses` would slow that command by a tenth.
"""

import argparse
import enum
import os
import textwrap
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

from nltsp.errors import InputError, check_number, unknown

PathLike = str | os.PathLike[str]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Caller(enum.Flag):
    """The commands and the functions that take options."""

    TUNE_COMMAND = enum.auto()
    AUTOTUNE = enum.auto()
    TUNE_PASS = enum.auto()
    COMPILE = enum.auto()
    FUSE_COMMAND = enum.auto()
    FUSE_STEP = enum.auto()


_STANDALONE = Caller.TUNE_COMMAND | Caller.AUTOTUNE
_INFERENCE = _STANDALONE | Caller.TUNE_PASS | Caller.COMPILE
_TRAINING = Caller.FUSE_COMMAND | Caller.FUSE_STEP
_COMMANDS = Caller.TUNE_COMMAND | Caller.FUSE_COMMAND


class Option(NamedTuple):
    """What is declared of an option, beside its name, its type and its default.

    On the command line, an int or a float is read as one, and anything else as a word. An option
    that `takes_words` reads several, joined by spaces, and if it `adds_up` it may be repeated.
    A bool is a flag: `--name`, or `--no-name` if its default is True.
    `check` raises `InputError` for a wrong value. Values that depend on one another, or on the
    machine, are checked by `Setup.of`. Where a training step is fused, `training_help` and
    `training_default` take the place of the others.
    """

    help: str
    metavar: str | None = None
    callers: Caller = _INFERENCE | _TRAINING
    takes_words: bool = False
    adds_up: bool = False
    check: Callable[[str, Any], None] | None = None
    training_help: str = ""
    training_default: Any = None


def _seconds(name: str, value: Any) -> None:
    check_number(name, value, 0.001, whole=False)


def _count_from(least: int) -> Callable[[str, Any], None]:
    return lambda name, value: check_number(name, value, least, whole=True)


def _true_or_false(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise InputError(f"the option {name} is {value!r:.100}. Give True or False.")


class Options(NamedTuple):
    """What a user has asked for, as it was given.

    To add an option, add a field such as `rounds: Annotated[int, Option("its help", "N")] = 3`.
    """

    target: Annotated[
        Any,
        Option(
            "cpu (default), cuda, rocm or ascend, with an optional chip: cpu:avx2, cuda:sm_80, "
            "rocm:gfx90a, ascend:910B1. cpu:avx512,avx2 or cpu:all makes one export for several",
            training_help="ascend (default), with an optional chip: ascend:910B1",
            training_default="ascend",
        ),
    ] = "cpu"
    time: Annotated[
        float | None,
        Option(
            "seconds for the whole run (with no limit on trials: 60, or 300 for a network)",
            "SECONDS",
            check=_seconds,
            training_help="seconds after which each kernel takes the first tiling that works",
        ),
    ] = None
    trials: Annotated[
        int | None,
        Option(
            "how many new candidates to measure",
            "N",
            check=_count_from(0),
            training_help="tilings to time for each kernel (default: 4 on an NPU, else 32)",
        ),
    ] = None
    threads: Annotated[
        int | None,
        Option(
            "threads of a CPU kernel (default: one for each core)",
            "N",
            _INFERENCE,
            check=_count_from(1),
        ),
    ] = None
    seed: Annotated[
        int,
        Option(
            "seed of the search, the model and the test inputs (default: 0)",
            "N",
            check=_count_from(0),
        ),
    ] = 0
    out: Annotated[
        PathLike | None,
        Option(
            "folder for records and kernel (default: under runs/); the same folder again resumes",
            "DIR",
            training_help="folder for the package and the records (default: under runs/)",
        ),
    ] = None
    store: Annotated[
        PathLike | None,
        Option("library of records across runs (default: in your cache), or none", "DIR|none"),
    ] = "default"
    model: Annotated[
        PathLike | None,
        Option(
            "the cost model to start from: pretrained (default), untrained, random, or a file",
            "PATH|pretrained|untrained|random",
        ),
    ] = None
    winograd: Annotated[
        bool, Option("switch Winograd's algorithm off, and keep plain summation", None, _INFERENCE)
    ] = True
    timeout: Annotated[
        float | None,
        Option(
            "seconds after which one candidate is given up (default: by its size)",
            "SECONDS",
            check=_seconds,
        ),
    ] = None
    inputs: Annotated[
        Any,
        Option(
            "real examples of the inputs, by name or in order, to check and time on",
            "FILE.npz",
            _STANDALONE,
        ),
    ] = None
    input_shape: Annotated[
        str | Mapping[str, Any] | None,
        Option(
            "sizes of symbolic dimensions: x=1,3,224,224, batch=1, or a range as batch=1..32",
            "NAME=SIZES",
            _STANDALONE | Caller.TUNE_PASS,
            takes_words=True,
            adds_up=True,
        ),
    ] = None
    objective: Annotated[
        str,
        Option(
            "latency (default) makes a network as fast as can be, and memory as small",
            "latency|memory",
            _INFERENCE,
        ),
    ] = "latency"
    max_memory: Annotated[
        int | str | None,
        Option(
            "the most that a network's activations and scratch may take, such as 8MiB",
            "SIZE",
            _INFERENCE,
            takes_words=True,
        ),
    ] = None
    precision: Annotated[
        str | None,
        Option(
            "bfloat16 rounds the operands of a float32 network's products; sums stay in float32",
            "float32|bfloat16",
            _INFERENCE,
        ),
    ] = None
    freeze: Annotated[
        bool,
        Option("promise that no parameter will change", None, Caller.COMPILE, check=_true_or_false),
    ] = False
    device_python: Annotated[
        PathLike | None,
        Option(
            "the Python whose torch reaches your GPUs or NPUs, if it is not this one",
            "PYTHON",
            _STANDALONE | _TRAINING,
        ),
    ] = None
    bundle: Annotated[
        PathLike | None,
        Option(
            "pack candidates into this file, to measure on a GPU or NPU elsewhere",
            "FILE",
            _STANDALONE,
        ),
    ] = None
    cluster: Annotated[
        str | None,
        Option(
            "build and measure on this Ray cluster: ray://HOST:PORT, or auto",
            "ray://HOST:PORT|auto",
            _STANDALONE,
        ),
    ] = None
    cluster_device: Annotated[
        str | None,
        Option(
            "if the cluster's nodes differ, measure on those whose device has this in its name",
            "TEXT",
            _STANDALONE,
        ),
    ] = None
    rpc: Annotated[
        str | None,
        Option(
            "measure on the boards behind the TVM RPC tracker at HOST:PORT/KEY",
            "HOST:PORT/KEY",
            _STANDALONE,
        ),
    ] = None
    advisor: Annotated[
        str | None,
        Option("the URL of an OpenAI-compatible endpoint that proposes groups", "URL", _TRAINING),
    ] = None
    advisor_model: Annotated[
        str | None, Option("which of the advisor's models, if it has several", "NAME", _TRAINING)
    ] = None
    install: Annotated[
        bool,
        Option("do not install the vendor's Ascend tools if they are missing", None, _COMMANDS),
    ] = True
    json: Annotated[
        bool, Option("print one JSON object in place of the summary", None, _COMMANDS)
    ] = False


class Declaration(NamedTuple):
    """An option as one caller has it."""

    type: Any
    default: Any
    option: Option


def declarations(caller: Caller) -> dict[str, Declaration]:
    """The options that a caller takes, by name."""
    found = {}
    for name, annotation in Options.__annotations__.items():
        (option,), default = annotation.__metadata__, Options._field_defaults[name]
        if caller in _TRAINING:
            option = option._replace(help=option.training_help or option.help)
            default = option.training_default or default
        if caller in option.callers:
            found[name] = Declaration(annotation.__origin__, default, option)
    return found


def from_keywords(caller: Caller, given: Mapping[str, Any]) -> Options:
    """Check the names and the values that a caller was given, and fill in the defaults."""
    declared = declarations(caller)
    for name, value in given.items():
        if name not in declared:
            raise unknown("option", str(name), declared)
        if check := declared[name].option.check:
            check(name, value)
    return Options(**{name: given.get(name, each.default) for name, each in declared.items()})


def add_arguments(parser: argparse.ArgumentParser, caller: Caller) -> None:
    """Give a command its options."""
    for name, (kind, default, option) in declarations(caller).items():
        flag, how = name.replace("_", "-"), dict[str, Any]()
        if default is True:
            flag, how = f"no-{flag}", {"action": "store_false"}
        elif default is False:
            how = {"action": "store_true"}
        elif option.takes_words:
            action = "extend" if option.adds_up else "store"
            how = {"metavar": option.metavar, "nargs": "+", "action": action}
        else:
            first = (get_args(kind) or [kind])[0]
            how = {"metavar": option.metavar, "type": first if first in (int, float) else str}
        parser.add_argument(f"--{flag}", dest=name, default=default, help=option.help, **how)


def from_arguments(caller: Caller, arguments: argparse.Namespace) -> Options:
    """Check the options of a command line."""
    given = {name: getattr(arguments, name) for name in declarations(caller)}
    joined = {name: " ".join(words) for name, words in given.items() if isinstance(words, list)}
    return from_keywords(caller, given | joined)


def takes_options(caller: Caller) -> Callable[[_Function], _Function]:
    """Show a function's `**options` by name, in its signature and at the end of its docstring."""
    import inspect

    def documented(function: _Function) -> _Function:
        signature, lines = inspect.signature(function), ["", "Options:"]
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for name, (kind, default, option) in declarations(caller).items():
            if name not in signature.parameters:
                keyword = inspect.Parameter.KEYWORD_ONLY
                parameters.append(
                    inspect.Parameter(name, keyword, default=default, annotation=kind)
                )
            text = f"False to {option.help}" if default is True else option.help
            indents: dict[str, Any] = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
            lines += textwrap.wrap(f"{name}: {text}.", 96, **indents)
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *lines])
        return function

    return documented
