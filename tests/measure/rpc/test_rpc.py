"""Each function whose name ends in `_inside` runs in the servers' network, called by a test."""

import io
import json
import logging.handlers
import math
import select
import signal
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest

import tuner
from measure.cpu.builders import Builders
from measure.device import DeviceSettings
from measure.rpc.backend import BoardBackend
from measure.rpc.board import AbandonedError, BoardAgent
from measure.rpc.boards import Boards
from measure.rpc.device import BoardDevice
from measure.rpc.hardware import BoardHardware, architecture_of
from measure.rpc.run import BoardJob, BoardRunner
from measure.rpc.tracker import Address, Tracker, parse
from nltsp.cpus import available_cpus
from nltsp.errors import InputError, NltspError
from nltsp.ir.chips.cpu import CPU_FILES, cpu_target, runnable_chips
from nltsp.outcome import Status
from scripts.data.sampling import random_spec_of
from scripts.soak import faults
from tests.support.boards import EmulatedBoard, Farm, switch_off
from tests.support.programs import outcomes, random_candidates, space_of
from tests.support.runs import normal, records
from tuner.artifacts.kernel import Kernel
from tuner.artifacts.manifest import Manifest
from tuner.tune import main
from tuner.workloads.spec import OPERATORS

pytestmark = pytest.mark.usefixtures("compiler")

SPEC = "matmul:m=32,n=32,k=32"


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with closing(Farm(tmp_path_factory.mktemp("farm"))) as farm:
        yield farm


@contextmanager
def device_at(rpc, timeout_s=None):
    remote = BoardBackend(rpc, None, 1)
    space = space_of(SPEC, remote.target)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(
            remote.open([space.workload.problem], DeviceSettings(Path(folder), 0, timeout_s))
        ) as group,
    ):
        yield group.device(0), space


def some_programs(space, count):
    return [each.program for each in random_candidates(space, np.random.default_rng(0), count)]


@contextmanager
def addresses_measured_on(before=lambda count: None):
    """`before` is told how many trials have begun."""
    seen, measure = [], BoardRunner.measure

    def watched(runner, *arguments):
        seen.append(runner._board.address)
        before(len(seen))
        return measure(runner, *arguments)

    with patch.object(BoardRunner, "measure", watched):
        yield seen


def command_inside(*arguments):
    with (
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
        patch.object(logging.getLogger(), "handlers", []),
    ):
        status = main(["--workload", SPEC, "--store", "none", "--out", "out", *arguments])
    return status, output.getvalue(), " ".join(errors.getvalue().split())


def is_right(kernel):
    a, b = normal(32, 32), normal(32, 32).T.copy()
    return np.allclose(kernel(a, b), a @ b, atol=1e-4)


def test_the_command_tunes_on_boards_and_exports_their_library(farm):
    rpc, *_ = farm.tracker(None, None, host="::1")
    status, output, errors = farm.inside(command_inside, "--rpc", rpc, "--trials", "3", "--json")
    assert status == 0 and "2 boards" in errors, errors
    result = json.loads(output)
    assert (result["trials"], result["failed"], result["verified"]) == (3, 0, "device")
    assert result["latency_us"] > 0 and result["torch_cpu_latency_us"] is None
    there, here = records("out")[0].target, cpu_target()
    assert (there.chip, there.memories) == (here.chip, here.memories)
    assert here.device in there.device
    assert is_right(tuner.load("out"))


def autotune_inside(rpc):
    with patch("tuner.backends.cpu.backend.open_library", side_effect=AssertionError("loaded")):
        kernel = tuner.autotune(SPEC, rpc=rpc, trials=0, store=None, threads=1)
    return kernel.verified, is_right(kernel)


def test_autotune_loads_a_boards_library_only_when_it_is_called(farm):
    assert farm.inside(autotune_inside, farm.tracker(None)[0]) == ("device", True)
    (folder,) = Path("runs").iterdir()
    manifest, chip = Manifest.read(folder), "sse4" if "neon" in runnable_chips() else "neon"
    target = replace(manifest.record.target, chip=chip, device="a board")
    foreign = replace(manifest, record=replace(manifest.record, target=target))
    foreign.write(folder)
    kernel = Kernel(folder, lazy=True)
    with pytest.raises(InputError, match=rf"tuned for cpu:{chip} \(a board\)"):
        is_right(kernel)


def ranges_inside(rpc):
    """The boards pass for other hardware, so nothing of theirs may run here."""
    with (
        patch("tuner.session.kernels.is_here", return_value=False),
        patch("tuner.session.ranges.operator.open_library", side_effect=AssertionError("loaded")),
        patch.object(BoardDevice, "check", autospec=True, side_effect=BoardDevice.check) as check,
    ):
        spec = "matmul:m=1..200,n=32,k=32"
        tuner.autotune(spec, rpc=rpc, trials=6, store=None, threads=1, out="out")
    return check.call_count


@pytest.mark.slow
def test_a_range_of_sizes_is_tuned_and_checked_on_a_board(farm):
    assert farm.inside(ranges_inside, farm.tracker(None)[0]) > 3
    kernel, w = tuner.load("out"), normal(32, 32)
    for x in (normal(rows, 32) for rows in (1, 7, 200, 333)):
        np.testing.assert_allclose(kernel(x, w), x @ w, atol=1e-4)


def faults_inside(rpc, planted):
    with device_at(rpc, timeout_s=0.5) as (device, space):
        good = space.default.program
        found = outcomes(device, [good, *(fault(good) for fault in planted), good])
        ((_, hopeless),) = device.measure([good], 1e-3, math.inf)
        # The deadline comes before the timeout.
        device._job = replace(device._job, timeout_s=60)
        assert not [*device.measure([faults.hanging(good)], 1e-3, time.monotonic() + 0.5)]
        finalists = [faults.half_written(good), faults.overrunning(good), good]
        return found, hopeless, device.choose(finalists, 0.1)


@pytest.mark.scenario("One bad candidate ends the run")
@pytest.mark.scenario("Remote timeouts")
def test_each_fault_on_the_board_is_its_candidates_own(farm):
    planted = {
        faults.half_written: Status.WRONG,
        faults.unbuildable: Status.BUILD_ERROR,
        faults.wrong: Status.WRONG,
        faults.overrunning: Status.CRASH,
        faults.altering_its_input: Status.CRASH,
        faults.hanging: Status.TIMEOUT,
    }
    rpc, servers = farm.tracker(None)[0], farm.servers()
    (first, *bad, last), hopeless, verdicts = farm.inside(faults_inside, rpc, [*planted])
    assert [outcome.status for outcome in bad] == [*planted.values()]
    assert "unwritten" in bad[0].reason and "Segmentation" in bad[3].reason
    assert "--timeout" in bad[-1].reason
    assert first.latency_us > 0 and last.latency_us > 0 and last.max_error < 1e-5
    assert len(hopeless.times_us) == 1
    assert [verdicts[at].status for at in range(3)] == [Status.WRONG, Status.CRASH, Status.OK]
    # The board is free: neither a session nor a kernel that hung is left on it.
    end = time.monotonic() + 10
    while farm.servers() - servers and time.monotonic() < end:
        time.sleep(0.02)
    assert farm.servers() <= servers


def queueing_inside(rpc, limit_s):
    """Each takes 0.8 of the limit on the board, by the clock and so on any machine."""
    with device_at(rpc, limit_s) as (first, space), device_at(rpc, limit_s) as (second, _):
        ((_, library),) = first._build([space.default.program], math.inf)
        Path("kernel.so").write_bytes(library.content)
        Path("slow.c").write_text(
            "#include <dlfcn.h>\n#include <unistd.h>\nint nltsp_threads;\n"
            + "".join(
                f"void {name}(void **a) {{ usleep({us});\n"
                f'void (*f)() = dlsym(dlopen("{Path.cwd()}/kernel.so", RTLD_NOW), "{name}");\n'
                "f(a); }\n"
                for name, us in (("nltsp_setup_0", 0), ("nltsp_run_0", int(0.8e6 * limit_s)))
            )
        )
        first._boards.agent.toolchain.run(
            "-std=c11", "-D_DEFAULT_SOURCE", "-shared", "-fPIC", "slow.c", "-o", "slow.so"
        )
        slow = replace(library, content=Path("slow.so").read_bytes())
        first._build = second._build = lambda programs, deadline: [(0, slow)]
        start = time.monotonic()
        with ThreadPoolExecutor() as threads:
            found = [*threads.map(outcomes, (first, second), [[space.default.program]] * 2)]
        return [outcome for (outcome,) in found], time.monotonic() - start


@pytest.mark.scenario("Remote timeouts")
def test_waiting_in_the_queue_never_counts_as_a_timeout(farm):
    found, seconds = farm.inside(queueing_inside, farm.tracker(None)[0], 2.3)
    assert [outcome.status for outcome in found] == [Status.OK] * 2
    assert seconds > 2 * 1.2 and all(outcome.latency_us >= 1.2e6 for outcome in found)


def giving_up_inside(rpc):
    """First while the board is busy, and then just as it has come free."""
    boards, turn = Boards(*parse(rpc)), Tracker.turn
    held = boards.borrow(lambda: True)
    with pytest.raises(AbandonedError):
        boards.borrow(chain([True], repeat(False)).__next__)

    def just_missed(tracker, seconds):
        Tracker.turn = turn
        held.close()
        assert select.select([tracker._socket], [], [], 60)[0]

    with patch.object(Tracker, "turn", just_missed):
        boards.borrow(chain([True], repeat(False)).__next__).close()


def test_a_turn_that_comes_as_we_leave_the_queue_is_not_dropped(farm):
    farm.inside(giving_up_inside, farm.tracker(None)[0])


def sharing_inside(rpc):
    """No trial goes on until two have begun."""
    both = threading.Event()
    with (
        device_at(rpc) as (device, space),
        addresses_measured_on(lambda count: both.set() if count > 1 else both.wait(30)) as seen,
    ):
        return {outcome.status for outcome in outcomes(device, some_programs(space, 2))}, seen


def test_several_boards_work_at_once(farm):
    statuses, seen = farm.inside(sharing_inside, farm.tracker(None, None)[0])
    assert statuses == {Status.OK} and len({*seen}) == 2


def unlike_inside(rpc):
    with (
        device_at(rpc) as (device, space),
        addresses_measured_on() as seen,
        patch("measure.rpc.boards.logger") as logger,
    ):
        found = outcomes(device, tried := some_programs(space, 3))
        found += device.choose(tried, 0.1).values()
    return {outcome.status for outcome in found}, {*seen}, str(logger.warning.call_args_list)


@pytest.mark.slow
@pytest.mark.skipif(available_cpus() < 2, reason="needs two CPUs, to make two boards differ")
def test_an_unlike_board_under_the_same_key_is_left_out(farm):
    statuses, seen, warnings = farm.inside(unlike_inside, farm.tracker(1, 2)[0])
    assert statuses == {Status.OK} and len(seen) == 1
    assert "CPUs: 2, and this run is on" in warnings


def losing_one_inside(rpc, servers, how):
    def lose(count):
        for pid in servers if count == 1 else ():
            if any(c.laddr.port == seen[0].port for c in psutil.Process(pid).net_connections()):
                switch_off(pid, how)

    with (
        device_at(rpc) as (device, space),
        addresses_measured_on(lose) as seen,
        patch("measure.rpc.session._SILENCE_S", 2),
    ):
        return [outcome.status for outcome in outcomes(device, some_programs(space, 2))], len(seen)


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_the_candidate_of_a_board_that_goes_away_is_measured_on_another(farm, how):
    rpc, _, *servers = farm.tracker(None, None)
    assert farm.inside(losing_one_inside, rpc, servers, how) == ([Status.OK] * 2, 3)


def breaking_off_inside(rpc):
    boards = Boards(*parse(rpc))
    # As a tuner does that is killed while it uploads.
    with boards.borrow(lambda: True)._session._socket as connection:
        connection.sendall((1 << 20).to_bytes(8, "little") + b"the start of a long message")
    with closing(boards.borrow(lambda: True)) as board:
        return board.hardware == boards.hardware


def test_a_board_serves_again_after_a_session_that_broke_off(farm):
    assert farm.inside(breaking_off_inside, farm.tracker(None)[0])


def losing_all_inside(rpc, pids):
    with (
        addresses_measured_on(lambda count: count == 3 and [*map(switch_off, pids)]),
        patch("measure.rpc.boards._GRACE_S", 0.5),
    ):
        return command_inside("--rpc", rpc, "--trials", "20", "--json")


@pytest.mark.parametrize(
    "gone", ["no working board 'b' left", pytest.param("has gone away", marks=pytest.mark.slow)]
)
def test_the_best_so_far_is_kept_when_all_goes_away(farm, gone):
    rpc, tracker, server = farm.tracker(None)
    pids = [server] if "board" in gone else [tracker, server]
    status, output, errors = farm.inside(losing_all_inside, rpc, pids)
    assert status == 0 and gone in errors and "Traceback" not in errors, errors
    assert [record.outcome.status for record in records("out")] == [Status.OK] * 2
    assert json.loads(output)["verified"] == "device" and is_right(tuner.load("out"))


def test_what_the_tracker_or_the_board_cannot_do_is_refused_at_the_start(farm):
    rpc, *_ = farm.tracker(1)
    foreign = "sse4" if "neon" in runnable_chips() else "neon"
    for arguments, message in {
        ("127.0.0.1:9189/b",): "cannot reach a TVM RPC tracker at 127.0.0.1:9189",
        (farm.tracker()[0],): "has no boards",
        (rpc + "c",): "'bc'. Did you mean 'b'? Choose from: b.",
        (rpc, "--threads", "2"): "more than the 1 CPUs on the board 'b'",
        (rpc, "--target", f"cpu:{foreign}"): f"cpu:{foreign} cannot be measured on the board 'b'",
        (rpc, "--target", "cuda"): "does not go with --target cuda",
        (rpc, "--bundle", "x.zip"): "--rpc does not go with --bundle",
    }.items():
        status, _, errors = farm.inside(command_inside, "--rpc", *arguments)
        assert status == 2 and message in errors, errors
    assert not Path("out").exists()


def silent_inside():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        start, rpc = time.monotonic(), f"127.0.0.1:{listener.getsockname()[1]}/b"
        return *command_inside("--rpc", rpc), time.monotonic() - start


def test_a_tracker_that_never_answers_is_reported_within_15_s(farm):
    status, _, errors, seconds = farm.inside(silent_inside)
    assert status == 2 and "timed out" in errors and seconds < 15


@pytest.mark.parametrize(
    "text",
    [
        *("", "pi", "host:9190", "host/pi", ":9190/pi", "host:9190/", "host:0/pi", "host:65536/pi"),
        *("::1:9190/pi", "[::1:9190/pi", "tcp://host:9190/pi", "host:9190/a b", "a..b:1/pi", 9190),
    ],
)
def test_a_malformed_address_is_refused(text):
    with pytest.raises(InputError, match="is not HOST:PORT/KEY"):
        parse(text)


def test_addresses_are_read():
    assert parse("[::1]:9190/pi-5") == (Address("::1", 9190), "pi-5")
    assert parse("lab.example:1/a/b") == (Address("lab.example", 1), "a/b")


def test_a_board_with_big_and_little_cores_is_tuned_for_the_big_ones():
    files = {
        "/proc/self/status": "Cpus_allowed_list:\t0-3,4-5\n",
        "/proc/cpuinfo": "CPU part\t: 0xd03\n" * 4 + "CPU part\t: 0xd08\n" * 2,
        "/sys/firmware/devicetree/base/compatible": "maker,board\nrockchip,rk3399\n",
        f"{CPU_FILES}4/cpufreq/cpuinfo_max_freq": "1800000\n",
        f"{CPU_FILES}4/cache/index2/level": "2\n",
        f"{CPU_FILES}4/cache/index2/size": "1024K\n",
    } | {f"{CPU_FILES}{cpu}/cpu_capacity": "1024" if cpu > 3 else "381" for cpu in range(6)}
    hardware = BoardHardware.of("aarch64", files)
    target, device = hardware.machine.target(None, None), "0xd03+0xd08 / rockchip,rk3399 / 1800 MHz"
    assert target.identity == ("cpu", "neon", f"aarch64 / {device}", 2)
    assert hardware.big_cpus == (4, 5) and target.memory("L2").size_bytes == 1 << 20
    assert hardware.machine.target("neon", 6).cores == 6


def test_a_32_bit_board_is_refused():
    with pytest.raises(InputError, match="64-bit Linux"):
        BoardAgent.compile(b"\x7fELF\x01\x01".ljust(18, b"\0") + b"\x28\0")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-compiler", r"no-such-compiler.*apt install gcc-.*-linux-gnu"),
        ("cc", r"cc does not compile for.*NLTSP_BOARD_CC"),
        ("'cc", "NLTSP_BOARD_CC is not a command"),
    ],
)
def test_an_unfit_cross_compiler_is_named_with_the_remedy(monkeypatch, command, message):
    monkeypatch.setenv("NLTSP_BOARD_CC", command)
    foreign = b"\x3e\0" if "neon" in runnable_chips() else b"\xb7\0"
    with pytest.raises(NltspError, match=message):
        BoardAgent.compile(b"\x7fELF\x02\x01".ljust(18, b"\0") + foreign)


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """Gives the outcomes of random candidates, cross-compiled and run under qemu."""
    folder = tmp_path_factory.mktemp("arm")
    with (
        closing(EmulatedBoard(folder)) as board,
        patch("measure.cpu.builders.MAX_BUILDERS", 1),
        closing(Builders("neon", folder, None, board.toolchain)) as builders,
    ):

        def run(spec, threads, rng, count, change=lambda program: program):
            space = space_of(spec, board.hardware.machine.target(None, threads))
            runner = BoardRunner(board, BoardJob.of(space.workload.problem, threads, 0, None))
            tried = [change(each.program) for each in random_candidates(space, rng, count)]
            for _, built in builders.build(tried, final=True):
                library = built.read()
                assert architecture_of(library.content) == "aarch64"
                yield runner.measure(library, 1e-3)

        yield run


@pytest.mark.parametrize(
    ("spec", "threads"),
    [
        ("matmul:m=37,n=61,k=29,bias=1,act=gelu", 3),
        ("conv2d:h=9,w=11,ci=16,co=22", 2),
        ("softmax:m=7,n=50,dtype=float16", 1),
        ("batch_matmul:b=2,m=5,n=19,k=7,dtype=bfloat16", 2),
        ("matmul:m=9,n=17,k=33,dtype=int32", 1),
        ("matmul:m=1..9,n=1..19,k=1..33", 2),
    ],
)
def test_cross_compiled_kernels_give_right_values_on_arm(on_arm, spec, threads):
    (outcome,) = on_arm(spec, threads, np.random.default_rng(0), 1)
    assert outcome.status is Status.OK, outcome


def test_a_wrong_kernel_is_caught_on_arm(on_arm):
    (outcome,) = on_arm(SPEC, 1, np.random.default_rng(0), 1, faults.half_written)
    assert outcome.status is Status.WRONG


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_random_workloads_give_right_values_on_arm(on_arm, name):
    rng = np.random.default_rng(list(name.encode()))
    for _ in range(4):
        spec, threads = random_spec_of(name, rng), int(rng.integers(1, 5))
        for outcome in on_arm(spec, threads, rng, 3):
            assert outcome.status is Status.OK, (spec, threads, outcome)
