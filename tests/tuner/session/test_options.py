"""Each option is declared once, and reaches every command and function that takes it."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest

import tuner
from nltsp import InputError
from tests.support.runs import environment, python
from tuner import fuse, tune
from tuner.session import options
from tuner.session.options import Caller, Options, from_arguments

NEW = """\
    effort: Annotated[int, Option("how hard to try", check=_count_from(1))] = 3
    json: Annotated["""
# Each caller is stopped where it hands its options on, and says what it has.
CALLERS = """
import inspect, json, pydoc, runpy, sys, types
module = sys.modules["tuner.session.options"] = types.ModuleType("tuner.session.options")
exec(open("declared.py").read(), vars(module))
import torch, tuner
from nltsp import InputError
from tuner import fuse, tune
from tuner.session.setup import Setup

class Arrived(BaseException):
    pass

def stop(options, *_, **__):
    raise Arrived(options.effort)

def arrives(call):
    try:
        call()
    except Arrived as arrived:
        return arrived.args[0]
    except InputError as error:
        return str(error)

def compile_with(**given):
    from tuner.integrations.torch_compile.compiled import backend
    backend(None, [], options=given)

Setup.of = stop
functions = {
    "autotune": lambda **given: tuner.autotune("matmul", **given),
    "TunePass": tuner.TunePass,
    "torch.compile": compile_with,
    "fuse_step": lambda **given: tuner.fuse_step(None, (), **given),
}
found = {
    name: [arrives(lambda: call(**given)) for given in ({}, {"effort": 7}, {"effort": 0})]
    for name, call in functions.items()
}
for command, words in ((tune, ["--workload", "matmul"]), (fuse, ["a:b"])):
    given = [[], ["--effort", "7"], ["--effort", "0"]]
    found[command.__name__] = [arrives(lambda: command.main(words + more)) for more in given]
    assert "how hard to try" in command.make_parser().format_help()
for function in (tuner.autotune, tuner.TunePass, tuner.fuse_step):
    assert inspect.signature(function).parameters["effort"].default == 3
    assert "effort: how hard to try." in pydoc.render_doc(function)
print(json.dumps(found))
"""


def test_a_new_option_is_one_line_and_reaches_every_caller():
    source = Path(options.__file__).read_text()
    Path("declared.py").write_text(source.replace("    json: Annotated[", NEW))
    found = json.loads(python(CALLERS))
    refusal = "effort=0 is impossible. Give a whole number from 1 up."
    assert [found.pop(command) for command in ("tuner.tune", "tuner.fuse")] == [[3, 7, None]] * 2
    assert [*found.values()] == [[3, 7, refusal]] * 4


def test_a_misspelt_keyword_and_one_of_another_caller_are_named():
    with pytest.raises(InputError, match=r"unknown option 'tim'\. Did you mean 'time'"):
        tuner.autotune("matmul", tim=3)
    with pytest.raises(InputError, match="unknown option 'advisor'"):
        tuner.autotune("matmul", advisor="x")


def test_the_released_arguments_keep_their_places_and_defaults():
    parameters = inspect.signature(tuner.autotune).parameters
    assert [p.name for p in parameters.values() if p.kind is not p.KEYWORD_ONLY] == [
        "workload",
        "target",
    ]
    assert {name: p.default for name, p in parameters.items() if p.default is not None} == {
        "workload": inspect.Parameter.empty,
        "target": "cpu",
        "seed": 0,
        "store": "default",
        "winograd": True,
        "objective": "latency",
    }


def test_a_command_line_gives_the_same_options_as_keywords():
    words = "--no-winograd --input-shape a=1 b=2 --input-shape c=3"
    words += " --max-memory 1 --max-memory 8 MiB"
    found = from_arguments(Caller.TUNE_COMMAND, tune.make_parser().parse_args(words.split()))
    assert found == Options(winograd=False, input_shape="a=1 b=2 c=3", max_memory="8 MiB")
    arguments = fuse.make_parser().parse_args(["--no-install"])
    assert from_arguments(Caller.FUSE_COMMAND, arguments) == Options("ascend", install=False)


def test_help_imports_nothing_that_is_slow():
    words = [sys.executable, "-X", "importtime", "-m", "tuner.tune", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, env=environment(), check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tuner.session.options" in imported and not {"numpy", "dataclasses"} & imported
