"""The threads and stacks that kernels run on, tried from C by `runtime_probe.c`."""

import os
import re
import shutil
import subprocess

import pytest

from nltsp.cpus import available_cpus
from nltsp.ir.chips.cpu import cpu_target, pinning
from nltsp.runtime.cpu.toolchain import Runtime, Toolchain
from tests.support.runs import ROOT


def prober(folder, toolchain, *emulator):
    source, program = ROOT / "tests/support/runtime_probe.c", folder / "probe"
    code, headers = Runtime.compile(folder, toolchain).code, ROOT / "nltsp/runtime/cpu"
    toolchain.run("-O1", "-pthread", f"-I{headers}", source, code, "-lm", "-o", program)

    def probe(name, **more):
        words = [*emulator, program, name]
        done = subprocess.run(words, capture_output=True, env=os.environ | more, check=True)
        return [*map(int, done.stdout.split())]

    return probe


@pytest.fixture(scope="module")
def probe(compiler, tmp_path_factory):
    return prober(tmp_path_factory.mktemp("probe"), Toolchain.native())


def test_each_iteration_runs_once_on_any_number_of_threads_and_callers(probe):
    assert probe("each_once") == [0]


def test_nobody_waits_for_a_worker_that_never_gets_a_cpu(probe):
    assert probe("absent_worker") == [0]


def test_threads_that_wait_leave_their_cpus_to_others(probe):
    (cpu_ms,) = probe("waiting")
    # The caller waits for 200 ms in all, and so does the worker.
    assert cpu_ms < 40


def test_workers_round_as_their_caller_does(probe):
    assert probe("rounding") == [0, 1]


def test_workers_keep_to_the_cpus_of_their_present_caller(probe):
    cpus = len(os.sched_getaffinity(0))
    assert probe("affinity") == [1, cpus, cpus]


def test_trials_pin_each_thread(probe):
    if available_cpus() < 2:
        pytest.skip("needs two CPUs")
    assert probe("pinned", **pinning(cpu_target(threads=available_cpus()))) == [1, 1]


def test_the_smallest_stack_will_do_for_the_caller_and_as_the_default(probe):
    assert probe("small_stack") == [1, 1]


def test_a_child_that_is_forked_in_mid_call_starts_workers_of_its_own(probe):
    assert probe("forks") == [0]


def test_openmp_is_left_alone_once_it_has_kept_a_caller_waiting(probe):
    assert probe("stalls") == [0, 1]


def test_the_caller_does_it_all_where_no_thread_can_be_started(probe):
    assert probe("no_room") == [0, 1]


def test_it_asks_for_no_glibc_after_2_17(compiler, tmp_path):
    library = Runtime.compile(tmp_path).library.read_bytes()
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", library)), default=0) <= 17


def test_it_runs_on_arm(tmp_path):
    if not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))):
        pytest.skip("apt install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross")
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
    probe = prober(tmp_path, Toolchain.for_board("aarch64"), *emulator)
    assert probe("absent_worker") + probe("small_stack") + probe("rounding") == [0, 1, 1, 0, 1]
