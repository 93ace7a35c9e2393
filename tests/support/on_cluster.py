"""What the cluster's tests run inside their network namespace. Each returns JSON values."""

import json  # noqa: F401
import math
import os
import socket
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
from ray._private.state import available_resources_per_node

from measure.cluster import ray_calls
from measure.cluster.agent import NodeAgent
from measure.cluster.backend import open_cluster
from measure.cluster.hardware import HardwareRequest
from measure.device import DeviceSettings
from nltsp.errors import InputError
from scripts.soak import faults
from scripts.soak.local_cluster import ADDRESS
from tests.support.programs import outcomes, space_of


def unreachable(address):
    with (
        socket.create_server(("127.0.0.1", 10001)),
        mock.patch("measure.cluster.ray_calls._REACH_S", 1),
        pytest.raises(InputError) as refusal,
        open_cluster(address, HardwareRequest("cpu")),
    ):
        pass
    return str(refusal.value)


@ray.remote(num_cpus=1)
class Occupant:
    def ready(self):
        pass


def faults_and_a_queue():
    class Pretender(NodeAgent):
        def survey(self, request, count):
            found = super().survey(request, count)
            name = os.environ.get("PRETEND_TO_BE", found.target.device)
            return replace(found, target=replace(found.target, device=name))

        def call(self, token, packed):
            """At the end of the kernel that hangs, its node has been held for seconds."""
            results = super().call(token, packed)
            if any(getattr(each, "status", "") == "timeout" for each in results or []):
                node = ray.get_runtime_context().get_node_id()
                free.write_text(str(available_resources_per_node()[node].get("CPU", 0)))
            return results

    free = Path("free").absolute()
    ray_calls._join(ADDRESS)
    request = HardwareRequest("cpu", device="Z80")
    with pytest.raises(InputError) as refusal, open_cluster("auto", request, Pretender):
        pass
    with open_cluster("auto", HardwareRequest("cpu"), Pretender) as remote:
        space = space_of("matmul:m=40,n=48,k=64", remote.target)
        good = space.default.program
        with closing(
            remote.open([space.workload.problem], DeviceSettings(Path(), timeout_s=2))
        ) as group:
            device, planted = (
                group.device(0),
                [faults.wrong, faults.unbuildable, faults.overrunning],
            )
            found = outcomes(device, [good, *(fault(good) for fault in planted)])
            found += [*outcomes(device, [faults.hanging(good)]), *outcomes(device, [good])]
            occupants = [Occupant.remote() for _ in range(2)]
            ray.get([each.ready.remote() for each in occupants])
            both = [good, faults.wrong(good, 1.0)]
            queued = device.measure(both, None, math.inf)
            time.sleep(2.5)
            early = [work for work in device._under_way.values() if work.is_done]
            del occupants
            late = [str(outcome.status) for _, outcome in queued]
            while len(slots := [*group.dispatcher._slots]) < 2:
                time.sleep(0.1)
    assert ray.is_initialized()
    return {
        "refusal": str(refusal.value),
        "statuses": [str(each.status) for each in found],
        "reasons": [each.reason for each in found],
        "cpus free in a timing": float(free.read_text()),
        "while another holds it": early,
        "once it is free": late,
        "builders and timers": [sum(s.builds for s in slots), sum(s.times for s in slots)],
    }


def losses_at_the_start():
    """The first agent waits to be killed with its node, and the second dies by itself."""

    class Doomed(NodeAgent):
        def survey(self, request, count):
            with asked.open("a") as file:
                file.write("x")
            time.sleep(300 * (len(asked.read_text()) == 1))
            return os._exit(1) if len(asked.read_text()) == 2 else super().survey(request, count)

    class Broken(NodeAgent):
        def __init__(self):
            raise OSError("libtvm.so is damaged")

    asked = Path("asked").absolute()
    ray_calls._join(ADDRESS)
    with open_cluster("auto", HardwareRequest("cpu"), Doomed) as remote:
        about = remote.about
    with pytest.raises(InputError) as refusal, open_cluster("auto", HardwareRequest("cpu"), Broken):
        pass
    return {"about": about, "asked": len(asked.read_text()), "refusal": str(refusal.value)}


def network_and_dataset():
    import torch

    import tuner
    from scripts import collect

    model = torch.nn.Sequential(
        torch.nn.Conv2d(8, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 8, 1)
    )
    torch.export.save(torch.export.export(model.eval(), (x := torch.randn(1, 8, 12, 12),)), "m.pt2")
    network = tuner.autotune("m.pt2", cluster="auto", trials=12, store=None)
    with (
        open_cluster("auto", HardwareRequest("cpu")) as remote,
        mock.patch.dict(collect._EACH_HALF, cpu=4),
    ):
        halves = collect.collect(space_of("matmul:m=40,n=48,k=64", remote.target), remote)
    error = float(np.abs(network(x.numpy()) - model(x).detach().numpy()).max())
    return {"error": error, "halves": [sum(bool(r.latency_us) for r in each) for each in halves]}
