"""What a server does to a loaded kernel or network: it forks, reloads, and calls from threads."""

import ctypes
import os
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import tuner
from tests.support.networks import model_of, saved
from tests.support.runs import SAMPLES, normal, python
from tuner.artifacts.manifest import Manifest

pytestmark = pytest.mark.usefixtures("warm_workers")

X, W = normal(1, 28, 28, 64), normal(3, 3, 64, 64)
# Each script gets `load()`, and `is_right(loaded)`, which calls it. A hang ends at the alarm.
START = """
import os
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
import gc, signal, threading, numpy as np, tuner
signal.alarm(200)
*inputs, expected = np.load({arrays!r}).values()
def load(threads=2):
    return tuner.load({folder!r}, threads=threads)
def is_right(loaded, kind=np.asarray):
    return np.allclose(loaded(*map(kind, inputs)), expected, atol=2e-2)
def threads():
    return len(os.listdir("/proc/self/task"))
def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not work())
    return os.waitpid(child, 0)[1] == 0
"""


def convolved():
    image, weight = torch.tensor(X).permute(0, 3, 1, 2), torch.tensor(W).permute(3, 2, 0, 1)
    return torch.conv2d(image, weight, padding=1).permute(0, 2, 3, 1).numpy()


@pytest.fixture(scope="module")
def exports(compiler, warm_workers, tmp_path_factory):
    """By kind, a folder, and its inputs and output."""
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    home, options = tmp_path_factory.mktemp("serving"), {"trials": 0, "threads": 2, "store": None}
    tuner.autotune("conv2d:h=28,w=28,ci=64,co=64", out=home / "kernel", **options)
    model = model_of("(float[384,384] x) => (float[384,384] y) { y = MatMul(x, w) }", w=(384, 384))
    tuner.autotune(saved(model, home / "net.onnx"), out=home / "network", **options)
    rows, result = normal(384, 384), convolved()
    np.savez(home / "kernel.npz", X, W, result)
    np.savez(home / "network.npz", rows, rows @ rows / 4)
    found = {kind: (home / kind, home / f"{kind}.npz") for kind in ("kernel", "network")}
    return found | {"openmp": (SAMPLES / "kernel-1-cpu-openmp", home / "kernel.npz")}


@pytest.fixture
def script(exports, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)

    def run(kind, source):
        if kind == "openmp" and platform.machine() != "x86_64":
            pytest.skip("the sample is for x86-64")
        folder, arrays = map(str, exports[kind])
        return python(START.format(folder=folder, arrays=arrays) + source).split()

    return run


each_kind = pytest.mark.parametrize("kind", ["kernel", "network", "openmp"])


@each_kind
def test_a_child_calls_and_loads_on_threads_of_its_own_whatever_its_parent_is_doing(script, kind):
    source = """
first, stop = load(), threading.Event()
def serve():
    while not stop.is_set():
        assert is_right(first)
(busy := threading.Thread(target=serve)).start()
def works():
    return is_right(first) and is_right(load()) and threads() == 2
for _ in range(4):
    print(is_right(first) and in_a_child(works))
print(busy.is_alive())
stop.set()
"""
    assert script(kind, source) == ["True"] * 5


def test_a_fork_may_come_while_numpy_judges_weights_on_its_threads(script, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    source = """
kernel, stop = load(), threading.Event()
def prepare():
    while not stop.is_set():
        kernel.prepare(inputs[1])
threading.Thread(target=prepare).start()
for turn in range(6):
    stop.wait(0.013)
    print(in_a_child(lambda: turn or is_right(kernel)))
stop.set()
"""
    assert script("openmp", source) == ["True"] * 6


@each_kind
def test_loading_again_and_again_leaks_nothing_and_needs_no_cycle_collector(script, kind):
    source = """
import tempfile, tracemalloc
os.mkdir("temporary")
tempfile.tempdir = "temporary"
def held():
    with open("/proc/self/maps") as maps:
        libraries = maps.read().count("nltsp-")
    return libraries, len(os.listdir("/proc/self/fd")), threads(), os.listdir("temporary")
assert is_right(load()) and is_right(load())
gc.disable()
before = held()
tracemalloc.start()
assert all(is_right(load()) for _ in range(20))
arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
print(held() == before, threads(), len(tracemalloc.take_snapshot().filter_traces(arrays).traces))
"""
    assert script(kind, source) == ["True", "2", "0"]


@each_kind
def test_a_thread_with_a_small_stack_may_call(script, kind):
    # Python allows no less than 32 KiB. Judging a kernel's weights takes numpy more than that.
    source = f"""
threading.stack_size({32 if kind == "network" else 64} << 10)
for loaded in load(1), load(2):
    (small := threading.Thread(target=lambda: print(is_right(loaded)))).start()
    small.join()
"""
    assert script(kind, source) == ["True"] * 2


def test_all_libraries_share_their_workers_and_outlive_what_loaded_them(script, exports):
    source = f"""
import ctypes
ctypes.CDLL({str(exports["kernel"][0] / "kernel.so")!r}, ctypes.RTLD_GLOBAL)
others = [tuner.load(folder, threads=3) for folder in {[str(exports["kernel"][0])] * 3}]
run = others.pop().prepare(w := np.ones((3, 3, 64, 64), "f4"))
x = np.ones((1, 28, 28, 64), "f4")
results = [run(x), *(other(x, w) for other in others)]
print(is_right(load(3)), threads(), *{{round(y[0, 5, 5, 0]) for y in results}})
"""
    assert script("network", source) == ["True", "3", "576"]


def test_an_export_offers_tvms_libraries_none_of_their_own_names(exports):
    library = ctypes.CDLL(str(exports["kernel"][0] / "kernel.so"))
    assert hasattr(library, "nltsp_run") and not hasattr(library, "__TVMBackendParallelLaunch")


def test_calls_with_tensors_use_torchs_threads_but_never_in_a_child(script):
    source = """
import torch
torch.set_num_threads(2)
torch.ones(1 << 20).sin()
before = threads()
def in_torch(loaded):
    return is_right(loaded, torch.from_numpy)
print(in_a_child(lambda: in_torch(load()) and threads() == 2))
print(in_torch(network := load()), threads() == before)
print(in_a_child(lambda: in_torch(network) and threads() == 2))
print(is_right(network), threads() - before)
"""
    assert script("network", source) == ["True"] * 5 + ["1"]


def test_without_a_compiler_an_openmp_library_runs_and_leaves_no_child_waiting(script):
    source = """
os.environ["CC"] = "no-such-compiler"
print(is_right(load()), threads(), is_right(load()), in_a_child(lambda: is_right(load())))
"""
    assert script("openmp", source) == ["True", "2", "True", "True"]


def test_a_c_program_links_against_a_kernel_and_calls_it_on_a_small_stack(exports):
    folder = exports["kernel"][0]
    manifest = Manifest.read(folder)
    interface, given = manifest.interface, manifest.inputs + manifest.outputs
    arrays = [f"float {t.name}[{t.size}];" for t in given + interface.packed + interface.scratch]
    Path("main.c").write_text(f"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
extern int nltsp_threads;
int nltsp_setup({",".join(["float *"] * len(interface.setup))});
int nltsp_run({",".join(["float *"] * len(interface.run))});
{" ".join(arrays)}
static void *serve(void *unused) {{
    nltsp_setup({",".join(interface.setup)});
    nltsp_run({",".join(interface.run)});
    return unused;
}}
int main(void) {{
    pthread_t small;
    pthread_attr_t settings;
    nltsp_threads = 3;
    fread(x, sizeof x, 1, stdin), fread(w, sizeof w, 1, stdin);
    pthread_attr_init(&settings), pthread_attr_setstacksize(&settings, 16 << 10);
    pthread_create(&small, &settings, serve, NULL), pthread_join(small, NULL);
    fwrite(y, sizeof y, 1, stdout);
    return system("test $(ls /proc/$PPID/task | wc -l) -ge 3") != 0;
}}
""")
    subprocess.run(["cc", "-pthread", "main.c", folder / "kernel.so", "-o", "main"], check=True)
    done = subprocess.run(["./main"], input=X.tobytes() + W.tobytes(), capture_output=True)
    assert done.returncode == 0
    np.testing.assert_allclose(np.frombuffer(done.stdout, "f4"), convolved().ravel(), atol=2e-2)
