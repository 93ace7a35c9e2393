"""Benchmarks for GPUs. Only `compile` needs no GPU.

    python scripts/bench_gpu.py kernels [--minutes 9] [--out DIR] [SPEC ...]
    python scripts/bench_gpu.py bert [--minutes 9] [--out DIR]
    python scripts/bench_gpu.py compile [--candidates 200]

`kernels` checks every kind of kernel, races 16 shapes beside cuDNN, cuBLAS (or MIOpen and rocBLAS)
and torch's attention, and collects records until the time is up. Given SPECs, it only races those.
It runs from a clone, and needs numpy, torch, psutil, rich and the vendor's compiler.
See docs/gpu.md.

`bert` tunes BERT's encoder as a whole, and races that against `torch.compile`.

`compile` draws candidates at random, and compiles them with each vendor's compiler.
"""

import argparse
import math
import sys
from pathlib import Path


def main() -> None:
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    from nltsp.ir.chips.gpu import CHIPS
    from nltsp.terminal import carry_out
    from scripts.bench.gpu.bert import bert
    from scripts.bench.gpu.compiling import compile_
    from scripts.bench.gpu.run import kernels

    parts = {"kernels": kernels, "bert": bert, "compile": compile_}
    parser = argparse.ArgumentParser(
        prog="python scripts/bench_gpu.py",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("part", choices=parts)
    add("specs", nargs="*", metavar="SPEC")
    add("--target", default="cuda", choices=["cuda", "rocm"])
    add("--device-python", metavar="PYTHON")
    add("--minutes", type=float, default=9)
    add("--trials", type=float, default=math.inf, help="the most trials of each workload")
    add("--out", type=Path, default=Path("runs/gpu"), metavar="DIR")
    add("--chip", action="append", choices=CHIPS, help="by default sm_80 and gfx90a")
    add("--candidates", type=int, default=200)
    add("--seed", type=int, default=0)
    sys.exit(carry_out(parser, None, lambda arguments: parts[arguments.part](arguments)))


if __name__ == "__main__":
    main()
