"""ONNX's node tests as they are published, where they cannot be tuned as a whole.

`python -m tests.support.onnx_nodes_left [PATTERN]` prints how many pass, and each that does not.
"""

import logging
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import tuner
from nltsp import NltspError
from nltsp.runtime.onnx_runtime import options_for, session_of
from tests.support.onnx_nodes import cases, difference
from tuner.importers.files import read_network
from tuner.importers.onnx.evaluators import IR_VERSION
from tuner.importers.original import UnreadError

TUNED, LEFT, NOT_PASSED = (
    "tuned as a whole",
    "passed, with parts left",
    "ONNX Runtime does not pass it",
)


def _difference(results, expected):
    for ours, right in zip(results, expected, strict=True):
        if isinstance(right, list):
            found = _difference(ours, right) if len(ours) == len(right) else "a list's length"
        elif right is None or ours is None:
            found = ours is not right and "only one is missing"
        else:
            found = difference([np.asarray(ours)], [np.asarray(right)], limit=1e-3)
        if found:
            return found
    return None


def _is_passed_by_the_runtime(case):
    case.model.ir_version = min(case.model.ir_version, IR_VERSION)
    try:
        session = session_of(case.model.SerializeToString(), options_for(1))
        return not _difference(session.run(None, case.inputs), case.expected)
    except Exception:
        return False


def outcome(case, folder):
    """One of the three kinds above, or else what went wrong."""
    if not _is_passed_by_the_runtime(case):
        return NOT_PASSED
    onnx.save(case.model, path := Path(folder, "node.onnx"))
    inputs = [*case.inputs.values()]
    try:
        try:
            read_network(path, None, inputs, 0, 1)
            return TUNED
        except UnreadError:
            pass
        with mock.patch("tuner.session.mixed.racing._TURN_S", 0):
            out = Path(folder, case.name)
            results = tuner.autotune(path, inputs=inputs, trials=0, store=None, out=out)(*inputs)
    except NltspError as error:
        return f"refused: {error}"
    return _difference(results if case.expected[1:] else [results], case.expected) or LEFT


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for name, each in cases(has_constants=False).items():
            if re.search((sys.argv[1:] or [""])[0], name):
                if (found := outcome(each, scratch)) not in (TUNED, LEFT, NOT_PASSED):
                    print(name, found, flush=True)
                counts[found if found in (TUNED, LEFT, NOT_PASSED) else "failed"] += 1
    for kind, count in counts.most_common():
        print(count, kind)
