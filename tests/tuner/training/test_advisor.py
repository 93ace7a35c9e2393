import socket
import time
from pathlib import Path

import pytest

from nltsp.errors import InputError
from tests.support.chat_server import Raw, chat_server
from tuner.training.advisor import MAX_BYTES, Advisor, Listed

OPERATORS = (
    Listed("sigmoid", "bfloat16[8,768]", (), 7),
    Listed("mul", "bfloat16[8,768]", (0,), 7),
    Listed("sum", "float32[8]", (0, 1), None),
)
GOOD = '{"groups": [[2], [1, 0]]}'


def good(request):
    return GOOD


def proposed(answer):
    with chat_server(lambda request: answer) as server:
        return Advisor(server.url).propose(OPERATORS, ())


@pytest.fixture(autouse=True)
def without_a_key(monkeypatch):
    monkeypatch.delenv("NLTSP_ADVISOR_KEY", raising=False)


def test_the_prompt_holds_the_operators_the_evidence_and_the_failures():
    failures = [(((0, 1, 2),), "ub overflow: needs 260 KiB"), ((), "operator 1 is named twice")]
    with chat_server(good) as server:
        Advisor(server.url).propose(OPERATORS, failures)
    (request,) = server.requests
    prompt = "\n".join(message["content"] for message in request["messages"])
    for part in ("2: sum(0, 1) -> float32[8]", "kernels: [[0, 1]]", "[[0, 1, 2]]"):
        assert part in prompt
    assert all(why in prompt for _, why in failures)
    assert (request["model"], request["temperature"]) == ("scripted", 0)
    assert request["max_tokens"] <= 4096
    assert request["response_format"]["type"] == "json_schema"


@pytest.mark.parametrize(
    "answer",
    [
        GOOD,
        f"```json\n{GOOD}\n```",
        f"Fuse [0, 1] {{as on the GPU}}: {GOOD}. Good luck!",
        f'<think>{{"groups": [[0]]}}</think>{GOOD}',
    ],
)
def test_groups_are_found_and_sorted(answer):
    assert proposed(answer) == ((0, 1), (2,))


def test_fusing_nothing_is_an_answer():
    assert proposed('{"groups": []}') == ()


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        ("\x1b[2J\n\u202e" * 500, "not JSON"),
        ('{"groups": [[0, 1], [', "not JSON"),
        ('{"groups": open("ran", "w")}', "not JSON"),
        ('{"groups": ' + "[" * 100_000, "not JSON"),
        ('{"groups": [[' + "9" * 5000 + "]]}", "not JSON"),
        ('{"groups": 1}', "list of lists"),
        ('{"groups": [0, 1]}', "list of lists"),
        ('{"groups": [[0], []]}', "list of lists"),
        *[
            (f'{{"groups": [[{each}]]}}', "from 0 to 2")
            for each in ("3", "-1", "true", "1.0", "NaN", '"0"', "[0]")
        ],
        ('{"groups": [[0, 1], [1]]}', "1 is named twice"),
        (None, "no message"),
        (Raw(b'{"choices": []}'), "no message"),
        (Raw(b"<html>\xff"), "not JSON"),
        (Raw(b"[" * 100_000), "not JSON"),
        (Raw(b" " * (MAX_BYTES + 1)), "over 1 MiB"),
        (Raw(b"zz\r\n", headers={"Transfer-Encoding": "chunked"}), "connection failed"),
        (Raw(status=503), "HTTP 503"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_answer_gives_a_short_printable_reason(answer, why):
    reason = proposed(answer)
    assert why in reason
    assert reason.isascii() and reason.isprintable() and len(reason) < 120
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("second", "result"),
    [(GOOD, ((0, 1), (2,))), (Raw(status=400), "the server answered HTTP 400")],
)
def test_a_refused_schema_is_left_out_once(second, result):
    replies = iter([Raw(status=400), second])
    with chat_server(lambda request: next(replies)) as server:
        assert Advisor(server.url).propose(OPERATORS, ()) == result
    assert ["response_format" in request for request in server.requests] == [True, False]


def test_a_trickling_server_runs_out_of_time(monkeypatch):
    monkeypatch.setattr("tuner.training.advisor.ANSWER_TIMEOUT_S", 0.2)
    monkeypatch.setattr("tuner.training.advisor.CHECK_TIMEOUT_S", 0.5)
    trickle, start = Raw(b" " * 150, pause_s=0.02), time.monotonic()
    assert proposed(trickle) == "no answer came within 0.2 s"
    with chat_server(good, trickle) as server, pytest.raises(InputError, match="no answer came"):
        Advisor(server.url)
    assert time.monotonic() - start < 3


def test_a_redirect_is_not_followed():
    with chat_server(good) as other:
        assert "HTTP 302" in proposed(Raw(status=302, headers={"Location": f"{other.url}/models"}))
    assert not other.headers


def test_only_our_own_key_is_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "theirs")
    with chat_server(good) as server:
        Advisor(server.url)
        monkeypatch.setenv("NLTSP_ADVISOR_KEY", "ours\n")
        Advisor(server.url).propose(OPERATORS, ())
        monkeypatch.setenv("NLTSP_ADVISOR_KEY", "two\nlines")
        with pytest.raises(InputError, match="NLTSP_ADVISOR_KEY holds"):
            Advisor(server.url)
    assert [each["Authorization"] for each in server.headers] == [None, *["Bearer ours"] * 2]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_bypasses_the_proxy(monkeypatch, host):
    with chat_server(good) as proxy, chat_server(good) as server:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        Advisor(f"{host}:{server.server_port}")
    assert server.headers and not proxy.headers


@pytest.mark.parametrize(
    "typed", ["{}", " {}/ ", "HTTP://{}", "http://{}/v1/", "{}/v1", "{}/v1/chat/completions/"]
)
def test_an_address_is_taken_as_typed(typed):
    with chat_server(good) as server:
        assert Advisor(typed.format(f"127.0.0.1:{server.server_port}")).url == server.url


@pytest.mark.parametrize(
    "typed", ["", "file:///none", "ftp://{}", "http://", "{}x", "[::1", "me:secret@{}", "{}?secret"]
)
def test_another_kind_of_address_is_refused(typed):
    with chat_server(good) as server, pytest.raises(InputError, match="http or https") as caught:
        Advisor(typed.format(f"127.0.0.1:{server.server_port}"))
    assert "secret" not in str(caught.value) and not server.headers


def test_an_unreachable_endpoint_is_an_input_error():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"refused.*Start an OpenAI-compatible server"):
            Advisor(f"127.0.0.1:{bound.getsockname()[1]}")


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (("a", "b"), "lists 'a', 'b'. Name one with --advisor-model"),
        ((), "no model. Name one with --advisor-model"),
        (Raw(b"[1]"), "no model"),
        (Raw(b"<html>"), "not JSON.*correct --advisor"),
        (Raw(status=404), "HTTP 404.*correct --advisor"),
        (Raw(status=401), "HTTP 401. Set NLTSP_ADVISOR_KEY"),
    ],
)
def test_a_listing_of_no_use_names_the_remedy(models, message):
    with chat_server(good, models) as server, pytest.raises(InputError, match=message):
        Advisor(server.url)


def test_a_named_model_is_the_one_asked():
    with chat_server(good, ("a", "b")) as server:
        Advisor(server.url, "b").propose(OPERATORS, ())
    assert server.requests[0]["model"] == "b"
