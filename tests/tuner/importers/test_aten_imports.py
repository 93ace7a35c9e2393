"""The rules for ATen load without TVM, because `tuner.fuse` uses them and has no use for it."""

import subprocess
import sys


def test_training_and_the_rules_for_aten_do_not_load_tvm():
    code = "import sys, tuner.training.api, tuner.importers.aten; sys.exit('tvm' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
