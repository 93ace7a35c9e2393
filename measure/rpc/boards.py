"""The boards under one key of a tracker: find out what they are, and borrow one at a time."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress

from measure.device import DeviceLostError
from measure.rpc.board import AbandonedError, Board, BoardAgent
from measure.rpc.hardware import BoardHardware
from measure.rpc.session import RemoteError, RpcSession
from measure.rpc.tracker import Address, Tracker
from nltsp.errors import InputError, unknown

logger = logging.getLogger(__name__)

_NEEDS = (
    "It needs Linux with a glibc as new as the compiler's. "
    "Name an older compiler in NLTSP_BOARD_CC."
)
_FIRST_ANSWER_S = 8.0
_POLL_S, _NOTICE_S = 0.25, 5.0
# A server finds a restarted tracker within 5 s, and takes back an unused turn within 8.
_GRACE_S = 12.0
MAX_LOSSES = 3  # How many sessions may break off over one piece of work.


class Boards:
    """The boards under one key, less those whose hardware differs from the first to come free.

    Several threads may borrow at once.
    """

    def __init__(self, tracker: Address, key: str) -> None:
        self.tracker, self.key = tracker, key
        self.count = len(_first_listing(tracker, key))
        # The reason that a listed board is unusable. A board that lost its power stays listed.
        self._unfit: dict[Address, str] = {}
        self._has_waited = False
        try:
            self.agent, self.hardware, self.free_bytes = self._examine()
        except DeviceLostError as error:
            raise InputError(str(error)) from error

    def borrow(self, wanted: Callable[[], bool]) -> Board:
        """Borrow a board, waiting in the queue for as long as one is `wanted` and one is listed."""
        for address, session in self._sessions(wanted):
            with ExitStack() as stack:
                stack.callback(session.close)
                try:
                    board = Board(address, session, self.agent, wanted)
                except OSError as error:
                    self.leave_out(address, error)
                    continue
                if board.hardware == self.hardware:
                    self._unfit.pop(address, None)
                    stack.pop_all()
                    return board
            self.leave_out(address, f"it is {board.hardware}, and this run is on {self.hardware}")
        raise AbandonedError

    def leave_out(self, address: Address, why: OSError | str) -> None:
        """Count a board as unusable, until a later session with it works."""
        if address not in self._unfit:
            logger.warning("The board at %s is left out: %s.", address, _cause(why))
        self._unfit[address] = _cause(why)

    def recount(self) -> None:
        """Update `count`, because boards join and leave. `borrow` reports a tracker's fault."""
        with suppress(OSError):
            self.count = max(self._usable(), 1)

    def breaking_off(self) -> DeviceLostError:
        return DeviceLostError(
            f"sessions with the boards {self.key!r} keep breaking off. See their servers' output."
        )

    def _usable(self) -> int:
        """The number of listed boards that are not left out."""
        with closing(Tracker(self.tracker)) as tracker:
            return len(tracker.boards().get(self.key, set()) - set(self._unfit))

    def _sessions(self, wanted: Callable[[], bool]) -> Iterator[tuple[Address, RpcSession]]:
        """A session for each of our turns in the queue, until no board is `wanted`."""
        start = last_hope = time.monotonic()

        def keeps_waiting() -> bool:
            nonlocal last_hope
            if self._usable():
                last_hope = time.monotonic()
                self._tell_of_waiting(last_hope - start)
            return time.monotonic() < last_hope + _GRACE_S and wanted()

        while wanted():
            turn, tracker_fault = None, ""
            try:
                with closing(Tracker(self.tracker)) as tracker:
                    tracker.queue_for(self.key)
                    while not (turn := tracker.turn(_POLL_S)) and keeps_waiting():
                        pass
                    turn = turn or tracker.leave()
                if turn and (session := self._enter(*turn)):
                    yield turn[0], session
                keeps_waiting()
            except OSError as error:
                tracker_fault = _cause(error)
            if time.monotonic() > last_hope + _GRACE_S:
                raise DeviceLostError(self._why_lost(tracker_fault))
            if wanted():
                time.sleep(_POLL_S)

    def _enter(self, address: Address, match_key: str) -> RpcSession | None:
        try:
            return RpcSession(address.host, address.port, match_key)
        except OSError as error:
            self.leave_out(address, error)
            return None

    def _tell_of_waiting(self, waited_s: float) -> None:
        if waited_s > _NOTICE_S and not self._has_waited:
            self._has_waited = True
            logger.warning(
                "Waiting in the tracker's queue for a board %r. If nobody else is using one, start "
                "its RPC server again.",
                self.key,
            )

    def _why_lost(self, tracker_fault: str) -> str:
        if tracker_fault:
            return f"the tracker at {self.tracker} has gone away ({tracker_fault}). Start it again."
        causes = "".join(f" ({at}: {why})" for at, why in [*self._unfit.items()][-3:])
        return (
            f"the tracker at {self.tracker} has no working board {self.key!r} left{causes}. Start "
            "its RPC server again, at an address that this machine can reach."
        )

    def _examine(self) -> tuple[BoardAgent, BoardHardware, float]:
        address, session = next(self._sessions(lambda: True))
        with closing(session):
            try:
                agent = BoardAgent.compile(session.call("download", "/proc/self/exe"))
                session.load("runtime.so", agent.runtime)
                board = Board(address, session, agent, lambda: True)
                return agent, board.hardware, board.free_bytes()
            except RemoteError as error:
                raise InputError(
                    f"the board at {address} cannot load kernels: {error}. {_NEEDS}"
                ) from error
            except OSError as error:
                raise DeviceLostError(
                    f"the board at {address} has gone away ({_cause(error)}). Start it again."
                ) from error


def _first_listing(address: Address, key: str) -> set[Address]:
    """The boards under the key, asked for in a thread because a name's look-up has no timeout."""
    answer = Future[dict[str, set[Address]]]()

    def ask() -> None:
        try:
            with closing(Tracker(address)) as tracker:
                answer.set_result(tracker.boards())
        except (OSError, UnicodeError) as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        listed = answer.result(_FIRST_ANSWER_S)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot reach a TVM RPC tracker at {address}: {_cause(error)}. Check the address, or "
            "start one there: python -m tvm.exec.rpc_tracker --host ADDRESS --port PORT"
        ) from error
    if not listed:
        raise InputError(
            f"the tracker at {address} has no boards. Start an RPC server on one, with "
            f"--tracker {address} --key {key}."
        )
    if key not in listed:
        raise unknown(f"key of the tracker at {address}:", key, sorted(listed))
    return listed[key]


def _cause(error: Exception | str) -> str:
    return getattr(error, "strerror", None) or str(error) or "timed out"
