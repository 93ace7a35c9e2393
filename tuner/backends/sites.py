"""Reach the devices on other machines that a user names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nltsp.errors import InputError
from tuner.backends.kinds import backend_of
from tuner.backends.targets import parse_target


@contextmanager
def with_site(target: Any, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The options, with a `site` in place of those that say where it is."""
    rest = dict(options)
    cluster, device, rpc = (rest.pop(key, None) for key in ("cluster", "cluster_device", "rpc"))
    python = rest.get("device_python")
    if device is not None and cluster is None:
        raise InputError("--cluster-device chooses among a cluster's nodes. Add --cluster.")
    places = {"--cluster": cluster, "--rpc": rpc, "--bundle": rest.get("bundle")}
    if len(named := [option for option, value in places.items() if value is not None]) > 1:
        raise InputError(f"{named[0]} does not go with {named[1]}. Leave one of them out.")
    kind, chip, threads = parse_target(target, rest.get("threads"))
    if cluster is not None:
        from measure.cluster.backend import open_cluster
        from measure.cluster.hardware import HardwareRequest

        wish = HardwareRequest(kind, chip, threads, device, python and str(python))
        with open_cluster(cluster, wish) as site:
            yield rest | {"site": site}
    elif rpc is not None:
        if python is not None and backend_of(kind).accelerator is None:
            raise InputError(
                "--rpc tunes a board's CPU, and does not go with --device-python. Leave it out."
            )
        yield rest | {"site": backend_of(kind).boards(rpc, chip, threads)}
    else:
        yield rest
