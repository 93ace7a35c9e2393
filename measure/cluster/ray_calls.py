"""Every call to Ray, and the workarounds that Ray needs."""

import logging
import pickle
import re
import signal
import socket
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from unittest import mock
from urllib.parse import urlsplit

from measure.cluster.dispatcher import Call, SlotLostError
from nltsp.errors import InputError, NltspError, TuningError

try:
    import grpc
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as missing:
    raise InputError(
        f"--cluster needs Ray and its client ({missing}). "
        "In a clone of nltsp, run: pip install '.[ray]'"
    ) from missing

logger = logging.getLogger(__name__)

CLIENT_PORT = 10001
_REACH_S, _POLL_S = 6.0, 1.0
_JOINS = 4
_FORKS = "Start the head with GRPC_ENABLE_FORK_SUPPORT=0 to avoid this wait."
# After a minute without its head, Ray ends our process before we can print a message.
_SILENCE_S, _LEAVE_S = 40.0, 5.0

_Result = TypeVar("_Result")


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to a cluster, and never start one.

    A caller's own connection is used, and left open.
    """
    # Once the head is lost, any call to Ray would start a new cluster here.
    with mock.patch("ray._private.auto_init_hook.enable_auto_connect", False):
        if ray.is_initialized():
            yield
            return
        _reach(address)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        # Ray prints news of its nodes among our results whatever its settings, even at shutdown.
        with (
            mock.patch("ray._private.worker.print_to_stdstream", _note),
            mock.patch("ray.util.client.logsclient.LogstreamClient.stdstream", _note_from_client),
        ):
            _join(address)
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler would save nothing.
            try:
                warnings.filterwarnings("ignore", "More than 10MB of messages")
                yield
            finally:
                with suppress(TimeoutError):
                    _within(_LEAVE_S, ray.shutdown)


def _within(seconds: float, function: Callable[[], _Result]) -> _Result:
    """Call a function in a thread. After `seconds`, raise `TimeoutError` and leave it running."""
    answer = Future[_Result]()

    def call() -> None:
        try:
            answer.set_result(function())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return answer.result(seconds)


def _join(address: str) -> None:
    for left in reversed(range(_JOINS)):
        try:
            with warnings.catch_warnings(action="ignore"):
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            return
        except Exception as error:
            ray.shutdown()
            # The head forks a server for each client, and now and then gRPC aborts that.
            is_transient = "Initialization failure from server" in str(error)
            if left and is_transient:
                logger.warning("Ray's head could not start a server; trying again. %s", _FORKS)
                continue
            why = f"{_summary(error)} Its nodes need the same Python and Ray as this machine."
            if "authentication" in str(error).lower():
                why = (
                    "this machine lacks its token. Run `ray get-auth-token` on the head, and put "
                    "it in ~/.ray/auth_token here. If it has none, set RAY_AUTH_MODE=disabled."
                )
            kind = TuningError if is_transient else InputError
            raise kind(f"cannot join the Ray cluster at {address}: {why}") from error


def _note(message: Mapping[str, Any], ignore_prefix: bool) -> None:
    logger.debug("Ray says: %s", " ".join(message["lines"]))


def _note_from_client(client: object, level: int, msg: str) -> None:
    logger.debug("Ray says: %s", msg)


def _reach(address: str) -> None:
    """Raise `InputError` soon if the cluster cannot be reached.

    Ray itself would try for minutes.
    """
    if address == "auto":
        from ray._private.services import get_ray_address_from_environment

        try:
            address = get_ray_address_from_environment("auto", None)
        except ConnectionError:
            raise InputError(
                "no Ray cluster runs on this machine. Start one with `ray start --head`, or pass "
                "--cluster ray://HOST:PORT."
            ) from None
    if is_client := address.startswith("ray://"):
        remedy = f"Check that `ray start --head` runs there, with its client port, {CLIENT_PORT}."
    else:
        remedy = "If it has ended, run `ray stop`, and then `ray start --head`."
    try:
        # The look-up of a host name has no timeout that we can set.
        why = _within(_REACH_S + 1, lambda: _ping(address.removeprefix("ray://"), is_client))
    except TimeoutError:
        why = "no answer"
    if why:
        raise InputError(f"cannot reach the Ray cluster at {address}: {why}. {remedy}")


def _ping(place: str, is_client: bool) -> str:
    """The reason that no Ray answers at this address, or "" if one does."""
    from ray._private.grpc_utils import init_grpc_channel
    from ray.core.generated.ray_client_pb2 import ClusterInfoRequest, ClusterInfoType

    parts, start = urlsplit(f"//{place}"), time.monotonic()
    try:
        socket.create_connection((parts.hostname, parts.port or 0), _REACH_S).close()
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", None) or str(error)
    ping = b""
    if is_client:
        ping = ClusterInfoRequest(type=ClusterInfoType.PING).SerializeToString()
    method = "RayletDriver/ClusterInfo" if is_client else "NodeInfoGcsService/GetClusterId"
    with init_grpc_channel(place, options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(f"/ray.rpc.{method}")(ping, start + _REACH_S - time.monotonic())
        except grpc.RpcError as error:
            if error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "UNIMPLEMENTED"):
                return "what listens there does not answer as Ray does"
        except ray.exceptions.AuthenticationError:
            pass  # `_join` reports this.
    return ""


def nodes() -> dict[str, tuple[str, Mapping[str, float]]]:
    """The address and the resources of each live node, by its id."""
    try:
        found = [each for each in _within(_SILENCE_S, ray.nodes) if each["Alive"]]
    except Exception as error:
        raise TuningError(f"its head does not answer ({_summary(error)})") from error
    return {each["NodeID"]: (each["NodeManagerAddress"], each["Resources"]) for each in found}


class RemoteAgent:
    """A handle to one node's `NodeAgent`. Calls raise `SlotLostError` once either has gone."""

    def __init__(self, agent: type, node: str, threads: int) -> None:
        self._here = NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"num_cpus": 0, "max_concurrency": threads, "scheduling_strategy": self._here}
        self._lease, self.is_ended = _lease_task(), False
        self._pending, self._lock = set[Future[Any]](), threading.Lock()
        with _translated():
            self._actor: Any = ray.remote(**options)(agent).remote()

    def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        with _translated():
            answer = self._submit(getattr(self._actor, method), *arguments)
            end = seconds and time.monotonic() + seconds
            while not wait([answer], _POLL_S).done:
                if self.is_ended or (end and time.monotonic() > end):
                    raise SlotLostError("it does not answer")
            return answer.result()

    @contextmanager
    def leased(self, resource: str, amount: float, is_over: Callable[[], bool]) -> Iterator[Call]:
        """Lease a resource. This waits in Ray's queue until its turn, or the run `is_over`."""
        token, wanted = uuid.uuid4().hex, {"CPU": 0, "GPU": 0, resource: amount}
        options = {
            "num_cpus": wanted.pop("CPU"),
            "num_gpus": wanted.pop("GPU"),
            "resources": wanted,
        }
        with _translated():
            task = self._lease.options(scheduling_strategy=self._here, max_retries=0, **options)
            ended = self._submit(task, self._actor, token, resource)

        def call(*arguments: Any) -> Any:
            """Call the worker.

            A result counts only if the lease held, or others may have interfered.
            """
            packed = pickle.dumps(arguments)  # Ray's own picklers ask Python about each object.
            result = None if ended.done() else self.call("call", token, packed)
            if ended.done():
                raise SlotLostError("its lease ended")
            return result

        try:
            while not self.call("granted", token, _POLL_S):
                if ended.done() or is_over():
                    raise SlotLostError("its lease ended")
            yield call
        finally:
            with suppress(SlotLostError, TuningError), _translated():
                self._submit(self._actor.release, token)

    def end(self) -> None:
        was_ended, self.is_ended = self.is_ended, True
        if not was_ended:
            with suppress(Exception):
                _within(_POLL_S, lambda: ray.kill(self._actor))

    def settle(self) -> None:
        """Wait for pending calls, after `end`.

        Ray exits the process if a call is sent or answered while it shuts down.
        """
        for _ in ("the calls being sent", "their answers"):
            with self._lock:
                pending = [*self._pending]
            wait(pending, _POLL_S)

    def _submit(self, function: Any, *arguments: Any) -> Future[Any]:
        with self._lock:
            if self.is_ended:
                raise SlotLostError("it has left")
            self._pending = {each for each in self._pending if not each.done()}
            self._pending.add(sent := Future[None]())
        try:
            answer: Future[Any] = function.remote(*arguments).future()
            with self._lock:
                self._pending.add(answer)
            return answer
        finally:
            sent.set_result(None)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except SlotLostError:
        raise
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        raise TuningError(str(cause) if isinstance(cause, NltspError) else repr(cause)) from error
    except Exception as error:
        if "ModuleNotFoundError" in str(error):
            raise TuningError("its Python lacks nltsp. Install the same release there.") from error
        if "raised in its creation task" in str(error):
            raise TuningError(f"nltsp cannot start there ({_summary(error)})") from error
        if isinstance(error, ray.exceptions.RayActorError):
            raise SlotLostError("its agent has gone") from error
        has_left = isinstance(error, ray.exceptions.ActorUnschedulableError)
        raise SlotLostError("it has left" if has_left else _summary(error)) from error


def _lease_task() -> Any:
    """The Ray task that holds a lease. It is pickled by value, so its process imports nothing."""

    def _lease(agent: Any, token: str, resource: str) -> None:
        devices = ray.get_runtime_context().get_accelerator_ids().get(resource) or [""]
        # `ray.get` would give its CPUs back.
        agent.hold.remote(token, devices[0]).future().result()

    return ray.remote(_lease)


def _summary(error: Exception) -> str:
    """An error's message on one line. Only the last entry of a remote traceback is kept."""
    text = re.split(r"\n(?=\S)", whole)[-1] if '  File "' in (whole := str(error)) else whole
    return " ".join(text.split())[:300] or type(error).__name__
