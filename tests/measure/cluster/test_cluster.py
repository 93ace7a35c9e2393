"""On a real Ray cluster of two nodes, in a network that has nothing but loopback."""

import itertools
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import nltsp
import tuner
from measure.cluster import ray_calls
from scripts.soak.local_cluster import ADDRESS, LocalCluster
from tests.support.namespace import Namespace
from tests.support.runs import COMMAND, environment, normal, records

SMALL = "matmul:m=40,n=48,k=64"


class Cluster(LocalCluster):
    def __init__(self, namespace):
        super().__init__(namespace.prefix)
        self.namespace = namespace

    def tune(self, *arguments, **more):
        variables = environment(**self.environment | more)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return self.namespace.start([*COMMAND, "--json", *arguments], env=variables, **pipes)

    def python(self, function, prefix=()):
        source = f"from tests.support.on_cluster import *; print(json.dumps({function}))"
        variables = environment(**self.environment)
        done = self.namespace.run(
            [*prefix, sys.executable, "-c", source], env=variables, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture
def cluster(compiler):
    with closing(Namespace()) as namespace, closing(Cluster(namespace)) as made:
        yield made


def result(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return json.loads(output), errors


def await_records(process, count):
    path = Path("run/records.jsonl")
    while not path.exists() or path.read_text().count("\n") < count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)


def test_a_run_outlives_the_node_that_it_began_on(cluster):
    cluster.start(cpus=0)
    first = cluster.start(core=0)
    run = cluster.tune("--workload", SMALL, "--cluster", "auto", "--trials", 30, "--out", "run")
    await_records(run, 2)
    cluster.kill(first)
    cluster.start(core=1)
    done, errors = result(run)
    assert (done["trials"], done["failed"], done["verified"]) == (30, 0, "device")
    assert "1 thread, 1 × " in errors and "Going on without the node" in errors
    assert len({(each.sketch, str(each.decisions)) for each in records("run")}) == 30
    x, w = normal(40, 64), normal(64, 48)
    np.testing.assert_allclose(tuner.load("run")(x, w), x @ w, atol=1e-4)


@pytest.mark.slow
def test_a_start_outlives_its_only_node_and_then_its_only_agent(cluster):
    cluster.start(cpus=0)
    first = cluster.start(core=0)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(cluster.python, "losses_at_the_start()")
        while not (Path("asked").exists() and Path("asked").read_text()):
            assert not running.done(), running.result()
            time.sleep(0.05)
        cluster.kill(first)
        cluster.start(core=1)
        found = running.result()
    assert found["asked"] == 3 and found["about"].startswith("1 × ")
    assert "cannot start there (OSError: libtvm.so is damaged)" in found["refusal"]


@pytest.mark.scenario("Remote timeouts")
@pytest.mark.scenario("One bad candidate ends the run")
def test_on_two_unlike_nodes_one_times_and_both_build_and_a_queue_is_no_timeout(cluster):
    cluster.start(core=0)
    cluster.start(core=1, PRETEND_TO_BE="Another CPU")
    found = cluster.python("faults_and_a_queue()")
    assert found["statuses"] == ["ok", "wrong_result", "build_error", "crash", "timeout", "ok"]
    assert "raise --timeout" in found["reasons"][4]
    assert found["cpus free in a timing"] == 0 and found["while another holds it"] == []
    assert found["once it is free"] == ["ok", "ok"]
    assert found["builders and timers"] == [2, 1]
    assert found["refusal"].count("1 × cpu:") == 2 and "Another CPU" in found["refusal"]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("ray://127.0.0.1:9", "Connection refused"),
        ("ray://127.0.0.1", "does not answer as Ray does"),
        ("auto", "no Ray cluster runs on this machine"),
    ],
)
def test_a_cluster_that_cannot_be_reached_is_named(address, message, cluster):
    # Ray looks for a cluster among the machine's processes, where another test may have one.
    alone = "unshare", "--pid", "--fork", "--mount-proc"
    assert message in cluster.python(f"unreachable({address!r})", alone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": "head:6379"}, "Pass ray://HOST:10001"),
        ({"cluster": "ray://head:99999"}, "is not an address"),
        ({"cluster": "ray://[:11]"}, "is not an address"),
        ({"cluster": "local"}, "is not an address"),
        ({"cluster": "auto", "bundle": "b.zip"}, "does not go with --bundle"),
        ({"cluster": "auto", "target": "cpu:avx3"}, "unknown CPU chip"),
        ({"cluster_device": "EPYC"}, "Add --cluster"),
    ],
)
def test_a_wrong_call(options, message):
    with pytest.raises(nltsp.InputError, match=message):
        tuner.autotune(SMALL, store=None, **options)


def test_a_head_that_fails_to_start_a_server_is_asked_again(caplog):
    failure = ConnectionAbortedError("Initialization failure from server")
    with mock.patch("measure.cluster.ray_calls.ray") as ray:
        ray.init.side_effect = [failure, None, *[failure] * 4]
        ray_calls._join(ADDRESS)
        assert ray.init.call_count == 2 and "GRPC_ENABLE_FORK_SUPPORT=0" in caplog.text
        with pytest.raises(nltsp.TuningError, match="cannot join"):
            ray_calls._join(ADDRESS)


def test_what_ray_says_as_we_come_and_go_stays_out_of_the_results(capsys):
    from ray._private import worker
    from ray.util.client.logsclient import LogstreamClient

    def speak(*_, **__):
        worker.print_to_stdstream({"lines": ["A node has died"], "pid": "raylet"}, False)
        LogstreamClient.stdstream(None, level=-1, msg="A node has died")

    with (
        mock.patch("measure.cluster.ray_calls._reach"),
        mock.patch.multiple("ray", init=speak, shutdown=speak),
        ray_calls.connected(ADDRESS),
    ):
        speak()
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_each_gpu_is_leased_by_its_number_and_other_nodes_compile(cluster, gpu_python):
    cluster.start(cpus=1)
    cluster.start(cpus=0, gpus=2, CUDA_VISIBLE_DEVICES="3,5")
    options = "--target", "cuda", "--device-python", gpu_python, "--trials", 6, "--out", "run"
    done, errors = result(cluster.tune("--workload", SMALL, "--cluster", "auto", *options))
    assert (done["target"], done["verified"], done["failed"]) == ("cuda:sm_86", "device", 0)
    assert "2 × A pretended GPU" in errors and done["torch_gpu_latency_us"] > 0
    assert set(Path("visible").read_text().split()) == {"3,5", "3", "5"}


@pytest.mark.slow
def test_an_npu_is_leased_as_one(cluster, npu_python):
    cluster.start(npus=1)
    options = "--target", "ascend", "--device-python", npu_python, "--trials", 3, "--out", "run"
    done, _ = result(cluster.tune("--workload", "softmax:m=8,n=64", "--cluster", "auto", *options))
    assert (done["trials"], done["failed"], done["verified"]) == (3, 0, "interpreter")


@pytest.mark.slow
def test_a_range_of_sizes(cluster):
    cluster.start(core=0)
    spec, options = "matmul:m=1..200,n=48,k=64", ("--trials", 8, "--out", "run", "--store", "none")
    done, _ = result(cluster.tune("--workload", spec, "--cluster", "auto", *options))
    assert (done["failed"], done["verified"]) == (0, "device")
    kernel, w = tuner.load("run"), normal(64, 48)
    for x in (normal(rows, 64) for rows in (1, 7, 200, 333)):
        np.testing.assert_allclose(kernel(x, w), x @ w, atol=1e-4)


@pytest.mark.slow
def test_a_network_and_a_dataset(cluster):
    cluster.start(core=0)
    cluster.start(core=1)
    found = cluster.python("network_and_dataset()")
    assert found["error"] < 1e-4 and found["halves"] == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("address", [ADDRESS, "auto"])
def test_a_run_that_loses_its_head_says_so_and_keeps_its_records(address, cluster):
    head = cluster.start()
    run = cluster.tune("--workload", SMALL, "--cluster", address, "--trials", 9999, "--out", "run")
    await_records(run, 2)
    cluster.kill(head)
    _, errors = run.communicate(timeout=300)
    assert run.returncode == 1 and "the same command resumes" in errors, errors
    assert "Traceback" not in errors and len(records("run")) >= 2
    assert not cluster.namespace.pids()


@pytest.mark.slow
def test_a_missing_or_wrong_token_is_named(cluster):
    cluster.start()
    for address, token in itertools.product([ADDRESS, "auto"], ["", "0" * 64]):
        run = cluster.tune("--workload", SMALL, "--cluster", address, RAY_AUTH_TOKEN=token)
        _, errors = run.communicate(timeout=300)
        assert run.returncode == 2 and "lacks its token" in errors, errors
        assert "Traceback" not in errors


@pytest.mark.slow
def test_a_short_soak(compiler):
    Namespace().close()
    words = [sys.executable, "-m", "scripts.soak.run", "--minutes", "0", "--every", "1"]
    pipes = {"capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run([*words, "--trials", "16", "--rarity", "5"], env=environment(), **pipes)
    found = json.loads(done.stdout or "{}")
    assert found.get("problems") == [], done.stderr
    assert any(fault.endswith(("kernel", "result")) for fault in found["faults"])
    assert found["winners checked"] >= 2 and found["finished records"] >= 32
