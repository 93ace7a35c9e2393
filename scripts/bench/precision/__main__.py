"""Tune networks and operators in int8 and bfloat16, and time them beside the peers.

    python -m scripts.bench.precision [--time 300] [--parts static,...] [NETWORK ...]

`static` and `dynamic` race ONNX Runtime and OpenVINO on the same quantized file. `bfloat16` races
OpenVINO as it comes, which computes in bfloat16 where the CPU can. Each also gives the errors
against float32 on real inputs, and the share of the peak of the largest kernels. `operators` races
oneDNN, after a tenth of the time each. It needs the extra `bench`, and Hugging Face's hub. It takes
about 70 minutes. Tunings that are in `--keep` already are used again.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from nltsp.cpus import available_cpus
from nltsp.records.log import RecordLog
from nltsp.runtime.arrays import Array
from nltsp.terminal import new_parser
from scripts.bench.command import kept_run
from scripts.bench.networks.arguments import parsed
from scripts.bench.networks.peers import AS_IT_COMES, PEERS, Runtimes, started
from scripts.bench.networks.sizes import CASES
from scripts.bench.networks.zoo import onnx_file
from scripts.bench.precision import files, operators, samples
from scripts.bench.precision.peak import share
from scripts.bench.tables import header, row
from tuner.importers.onnx.evaluators import session
from tuner.workloads.spec import keys_of

_OURS, _TURNS, _TURNS_S, _SAMPLES, _LARGEST = "ours", 9, 8, 16, 5
_NETWORKS = {
    "static": ("resnet18", "resnet50", "mobilenet_v2"),
    "dynamic": ("bert", "minilm"),
    "bfloat16": ("bert", "vit", "resnet50"),
}
_SIZES = [(1, 8), (1, 13), (1, 37), (1, 64), (1, 128), (1, 384), (3, 77), (8, 64), (16, 150)]
Inputs = Sequence[Array]


def _speed(name: str, runtimes: Runtimes, timed: Sequence[Inputs]) -> None:
    ratios, peers = [], [each for each in runtimes.pools if each != _OURS]
    header(name, *(f"{each}, ms" for each in runtimes.pools), "× the faster")
    for inputs in timed:
        times, _ = runtimes.in_turns(inputs, _TURNS, _TURNS_S if timed[1:] else np.inf)
        ratios.append(min(float(np.median(times[peer] / times[_OURS])) for peer in peers))
        each = (f"{np.median(own) / 1e3:.2f}" for own in times.values())
        row("x".join(map(str, inputs[0].shape)), *each, f"{ratios[-1]:.2f}")
    if ratios[1:]:
        print(f"\ngeometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def _accuracy(plain: Path, runtimes: Runtimes, real: Sequence[Inputs]) -> None:
    """Each runtime's root mean square error against float32, relative to the results' own."""
    original, errors = session(plain, available_cpus()), []
    for inputs in real:
        feeds = {each.name: x for each, x in zip(original.get_inputs(), inputs, strict=True)}
        right, outputs = original.run(None, feeds)[0], runtimes.results(inputs)
        errors.append([np.linalg.norm(y - right) / np.linalg.norm(right) for y in outputs.values()])
    each = zip(runtimes.pools, np.mean(errors, axis=0), strict=True)
    print("\nerror against float32:", ", ".join(f"{name} {error:.4f}" for name, error in each))


def _kernels(out: Path) -> None:
    """The products with the most work, timed inside the network."""
    found = {}
    for record in RecordLog(out / "records.jsonl").read():
        name, keys = keys_of(record.workload)
        if record.chosen and record.latency_us and name in ("layer.conv", "layer.matmul"):
            sizes = [int(size) for key, size in keys.items() if key[0] in "ik" and key != "id"]
            label, work = "×".join(map(str, sizes)), 2 * int(np.prod(sizes))
            found[work, label] = share(record.sketch, work, record.latency_us)
    largest = sorted(found, reverse=True)[:_LARGEST]
    print("largest kernels:", "; ".join(f"{label} {found[work, label]}" for work, label in largest))


def _network(part: str, name: str, folder: Path, seconds: float) -> None:
    options = list[str]()
    if part == "dynamic":
        (plain, path), case = files.dynamic(name, folder / part), CASES[name]
        timed = [case.inputs(sizes, np.random.default_rng(0)) for sizes in _SIZES]
        real, options = samples.sentences(_SAMPLES, len(timed[0])), ["--input-shape", case.shape()]
    else:
        plain = path = onnx_file(name, folder)
        real = (
            samples.sentences(_SAMPLES, 2, 128) if name == "bert" else samples.images(_SAMPLES, 1)
        )
        timed = real[:1]
    if part == "static":
        path = files.static(name, folder)[1]
    elif part == "bfloat16":
        options = ["--precision", part]
    out = kept_run(str(path), seconds, path.with_name(f"{name}-{part}-{seconds:g}s"), *options)
    with started({_OURS: out} | {peer: peer for peer in (PEERS[0], AS_IT_COMES)}, path) as runtimes:
        _speed(f"{name}, {part}", runtimes, timed)
        _accuracy(plain, runtimes, real)
    _kernels(out)


def main() -> None:
    parser = new_parser("scripts.bench.precision", __doc__)
    names = [*dict.fromkeys(name for each in _NETWORKS.values() for name in each)]
    arguments = parsed(parser, names, [*_NETWORKS, "operators"], Path("runs/precision"))
    for part in (part for part in _NETWORKS if part in arguments.parts):
        for name in (n for n in _NETWORKS[part] if n in (arguments.networks or [n])):
            _network(part, name, arguments.keep.absolute(), arguments.time)
    if "operators" in arguments.parts:
        operators.race(arguments.keep.absolute(), arguments.time / 10)


if __name__ == "__main__":
    main()
