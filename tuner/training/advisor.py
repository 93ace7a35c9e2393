"""Ask a language model, on an OpenAI-compatible endpoint, how to group operators into kernels.

An answer is untrusted data. Only its shape is checked here; whether its groups are legal and gain
anything is decided as for any other proposal.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from ipaddress import ip_address
from threading import Thread
from typing import Any
from urllib import request
from urllib.parse import urlsplit

from nltsp.errors import InputError, byte_size

KEY_VARIABLE = "NLTSP_ADVISOR_KEY"
CHECK_TIMEOUT_S = 14.0
ANSWER_TIMEOUT_S = 120.0
MAX_BYTES = 1 << 20
_TASK = (
    "You group a training step's operators into kernels for an Ascend NPU. Each group is one "
    "launch, and an operator in no group runs alone. Group operators that read each other, as the "
    "GPU's kernels do. A group must fit the on-chip buffer: split one that was refused. Use each "
    'number at most once. Answer only with JSON: {"groups": [[numbers], ...]}.'
)

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Listed:
    """An operator. `reads` are positions in the same list, and `gpu_kernel` held it on the GPU."""

    name: str
    result: str
    reads: tuple[int, ...]
    gpu_kernel: int | None


class _UnusableError(Exception):
    def __init__(self, why: str, status: int | None = None) -> None:
        super().__init__(why)
        self.status = status


class Advisor:
    """A language model that proposes groups. Raises InputError unless the endpoint answers.

    `model` defaults to the only one that the endpoint serves.
    """

    def __init__(self, url: str, model: str | None = None) -> None:
        self.url, self._key = _base(url), os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch("[!-~]*", self._key):
            raise InputError(f"{KEY_VARIABLE} holds a space or odd character. Set it to the key.")
        # Built by hand, because the default opener would take the key along a redirect.
        self._opener = request.OpenerDirector()
        proxies = request.ProxyHandler({} if _is_loopback(self.url) else None)
        self._opener.add_handler(proxies)
        for handler in (request.HTTPHandler, request.HTTPSHandler, request.UnknownHandler):
            self._opener.add_handler(handler())
        try:
            listing = self._ask("models", None, CHECK_TIMEOUT_S)
        except _UnusableError as error:
            remedy = "Start an OpenAI-compatible server there, or correct --advisor."
            if error.status in (401, 403):
                remedy = f"Set {KEY_VARIABLE} to its key."
            raise InputError(f"cannot use the advisor at {self.url}: {error}. {remedy}") from None
        self.model = model or _only_model(listing, self.url)

    def propose(
        self, operators: Sequence[Listed], failures: Sequence[tuple[Groups, str]]
    ) -> Groups | str:
        """Sorted groups of positions in `operators`, or why the answer is of no use."""
        body = {
            "model": self.model,
            "messages": _messages(operators, failures),
            "temperature": 0,
            "max_tokens": min(256 + 8 * len(operators), 4096),
        }
        shaped = {**body, "response_format": _format(len(operators))}
        try:
            try:
                reply = self._ask("chat/completions", shaped, ANSWER_TIMEOUT_S)
            except _UnusableError as error:
                # Servers differ in the status with which they refuse a schema.
                if error.status not in (400, 415, 422, 500, 501):
                    raise
                reply = self._ask("chat/completions", body, ANSWER_TIMEOUT_S)
            return _groups(reply, len(operators))
        except _UnusableError as error:
            return str(error)

    def _ask(self, path: str, body: Any, timeout_s: float) -> Any:
        """Send a request from a thread, because a socket's own timeout restarts at each byte."""
        call = request.Request(f"{self.url}/{path}", body and json.dumps(body).encode())
        call.add_header("Content-Type", "application/json")
        if self._key:
            call.add_header("Authorization", f"Bearer {self._key}")
        done = Future[tuple[int, bytes]]()

        def fetch() -> None:
            try:
                with self._opener.open(call, timeout=timeout_s) as response:
                    done.set_result((response.status, response.read(MAX_BYTES + 1)))
            except Exception as error:
                done.set_exception(error)

        Thread(target=fetch, daemon=True).start()
        try:
            status, data = done.result(timeout_s)
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, TimeoutError):
                raise _UnusableError(f"no answer came within {timeout_s:g} s") from None
            raise _UnusableError(f"the connection failed: {_quote(str(cause))}") from None
        if status != 200:
            raise _UnusableError(f"the server answered HTTP {status}", status)
        if len(data) > MAX_BYTES:
            raise _UnusableError(f"the reply is over {byte_size(MAX_BYTES)}")
        with suppress(ValueError, RecursionError):
            return json.loads(data)
        raise _UnusableError(f"the reply is not JSON: {_quote(data[:80].decode('latin-1'))}")


def _base(typed: str) -> str:
    text = typed.strip()
    with suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        plain = parts.hostname and parts.port != 0 and "@" not in parts.netloc and not parts.query
        if plain and parts.scheme in ("http", "https"):
            path = parts.path.rstrip("/").removesuffix("/chat/completions")
            return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"
    # The URL is not repeated, because it may hold a password.
    raise InputError(
        "--advisor is not a plain http or https address. Give one like http://localhost:8080/v1, "
        f"with any key in {KEY_VARIABLE}."
    )


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    return host.rstrip(".").split(".")[-1] == "localhost"


def _only_model(listing: Any, url: str) -> str:
    names = []
    with suppress(LookupError, TypeError):
        names = [str(each["id"]) for each in listing["data"]]
    if len(names) != 1:
        served = ", ".join(map(_quote, names[:8])) or "no model"
        if len(names) > 8:
            served += " ..."
        raise InputError(f"the advisor at {url} lists {served}. Name one with --advisor-model.")
    return names[0]


def _messages(operators: Sequence[Listed], failures: Sequence[tuple[Groups, str]]) -> Any:
    lines, kernels = [], dict[int, list[int]]()
    for at, each in enumerate(operators):
        lines.append(f"{at}: {each.name}({', '.join(map(str, each.reads))}) -> {each.result}")
        if each.gpu_kernel is not None:
            kernels.setdefault(each.gpu_kernel, []).append(at)
    # In the answer's own form, which a small model can copy but cannot derive.
    lines.append(f"The GPU's kernels: {json.dumps(list(kernels.values()))}")
    for groups, why in failures:
        lines.append(f"Refused: {json.dumps(groups) if groups else 'an answer'}: {why[:300]}")
    return [{"role": "system", "content": _TASK}, {"role": "user", "content": "\n".join(lines)}]


def _format(count: int) -> dict[str, Any]:
    def array(items: Any, least: int) -> dict[str, Any]:
        return {"type": "array", "items": items, "minItems": least, "maxItems": max(count, 1)}

    groups = array(array({"type": "integer", "minimum": 0, "maximum": max(count - 1, 0)}, 1), 0)
    closed = {"type": "object", "required": ["groups"], "additionalProperties": False}
    schema = {**closed, "properties": {"groups": groups}}
    return {"type": "json_schema", "json_schema": {"name": "groups", "schema": schema}}


def _groups(reply: Any, count: int) -> Groups:
    match reply:
        case {"choices": [{"message": {"content": str(text)}}, *_]}:
            starts = list(re.finditer(r'"groups"\s*:\s*', text))
        case _:
            raise _UnusableError("the reply holds no message")
    try:
        # A reasoning model drafts answers before the one that it means.
        groups, _ = json.JSONDecoder().raw_decode(text, starts[-1].end())
    except (IndexError, ValueError, RecursionError):
        raise _UnusableError(f'the answer is not JSON with "groups": {_quote(text)}') from None
    if not isinstance(groups, list) or not all(isinstance(each, list) and each for each in groups):
        raise _UnusableError('"groups" is not a list of lists, none of them empty')
    seen = set[int]()
    for at in (at for group in groups for at in group):
        if type(at) is not int or not 0 <= at < count:
            raise _UnusableError(f"a group holds other than whole numbers from 0 to {count - 1}")
        if at in seen:
            raise _UnusableError(f"operator {at} is named twice")
        seen.add(at)
    return tuple(sorted(tuple(sorted(group)) for group in groups))


def _quote(text: str) -> str:
    escaped = ascii(text[:60])
    return escaped if len(escaped) <= 60 else f"{escaped[:57]}..."
