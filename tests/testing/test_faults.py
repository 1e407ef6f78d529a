import gzip
import json
from http.client import IncompleteRead, RemoteDisconnected

import pytest

from streamkit_engine.testing import Fault, Reply, Simulator, ToolCall
from tests.testing.wire import PATHS, PROVIDERS, ask, body_for, deltas, events, read_until, send, text

ENDINGS = {
    "chat": b'"finish_reason":"stop"',
    "responses": b"response.completed",
    "anthropic": b"message_stop",
    "gemini": b"STOP",
}


@pytest.mark.parametrize("format", PROVIDERS)
@pytest.mark.parametrize("kind", ["eof", "eof_in_event", "bare_done", "late_error"])
def test_cuts_that_end_the_body_properly(simulator, format, kind):
    sim = simulator(faults=[Fault(kind, after=5)])
    cut, clean = ask(sim, format=format).data, ask(sim, format=format).data
    assert deltas(cut) == deltas(clean)[:5]
    assert ENDINGS[format] in clean and ENDINGS[format] not in cut
    assert cut.endswith(b"\n") == (kind != "eof_in_event")
    assert (b"[DONE]" in cut) == (kind == "bare_done")
    assert (b"Overloaded" in cut) == (kind == "late_error")
    assert [(request.fault, request.tokens_sent) for request in sim.requests] == [(kind, 5), (None, 50)]


@pytest.mark.parametrize(
    ("kind", "error"),
    [("reset", ConnectionResetError), ("close", IncompleteRead), ("stale_connection", RemoteDisconnected)],
)
def test_cuts_that_drop_the_connection(simulator, kind, error):
    with pytest.raises(error):
        ask(simulator(faults=[kind]))


def test_a_stall_sends_keep_alives_until_the_client_leaves(simulator):
    sim = simulator(faults=[Fault("stall", after=3)])
    with send(sim, PATHS["chat"], body_for("chat")) as response:
        assert len(deltas(read_until(response, b": keep-alive\n\n" * 3))) == 3


def test_a_silent_stall_can_end(simulator):
    sim = simulator(faults=[Fault("silent_stall", seconds=0.1)])
    data = ask(sim).data
    assert text(data) == sim.answer("hi") and b"keep-alive" not in data


@pytest.mark.parametrize("kind", ["linger", "linger_without_done"])
def test_lingering(simulator, kind):
    sim = simulator(faults=[kind])
    with send(sim, PATHS["chat"], body_for("chat")) as response:
        data = read_until(response, ENDINGS["chat"])
        assert (b"[DONE]" in data) == (kind == "linger")
        assert sim.statistics().streams_open == 1


def test_the_cut_attempt_is_the_one_worded_wrongly(simulator):
    sim = simulator(faults=["different_retry", "shorter_retry"])
    different, longer, right = (ask(sim).data for _ in range(3))
    assert text(right) == sim.answer("hi")
    assert deltas(different)[:12] == deltas(right)[:12] and deltas(different)[12] != deltas(right)[12]
    assert text(longer).startswith(text(right) + " ")
    assert ENDINGS["chat"] not in different + longer


@pytest.mark.parametrize(
    ("fault", "status", "start", "headers"),
    [
        ("html_body", 200, b"<!DOCTYPE", {"content-type": "text/html"}),
        ("empty_body", 200, b"", {"content-length": "0"}),
        ("error_body", 200, b'{"error":', {}),
        ("not_streamed", 200, b'{"id":"chatcmpl', {"content-type": "application/json"}),
        (Fault("redirect", location="/elsewhere"), 307, b"", {"location": "/elsewhere"}),
        ("quota", 429, b'{"error":{"message":"You exceeded', {}),
        (403, 403, b'{"error":', {}),
        (
            Fault("status", status=529, retry_after=0.25),
            529,
            b"{",
            {"retry-after": "1", "retry-after-ms": "250"},
        ),
    ],
)
def test_faults_instead_of_a_stream(simulator, fault, status, start, headers):
    response = ask(simulator(faults=[fault]))
    assert response.status == status and response.data.startswith(start)
    assert headers.items() <= dict(response.getheaders()).items()


@pytest.mark.parametrize("format", PATHS)
@pytest.mark.parametrize(
    ("quirk", "sign"),
    [
        ("cr", b"\r\r"),
        ("crlf", b"\r\n\r\n"),
        ("bom", b"\xef\xbb\xbf"),
        ("no_space", b"data:{"),
        ("multiline_data", b"{\ndata: "),
        ("comments", b": PROCESSING"),
        ("unknown_events", b'"novelty"'),
        ("split_surrogates", b'\\ud83c"'),
        ("gzip", b"\x1f\x8b"),
    ],
)
def test_framing_keeps_the_text(simulator, format, quirk, sign):
    sim = simulator(quirks=[quirk], tokens=10)
    data = ask(sim, format=format).data
    assert sign in data
    assert text(gzip.decompress(data) if quirk == "gzip" else data) == sim.answer("hi")


def test_split_bytes(simulator):
    sim = simulator(faults=["split_bytes"], tokens=5)
    with send(sim, PATHS["chat"], body_for("chat")) as response:
        reads = list(iter(response.read1, b""))
    assert {len(read) for read in reads} == {1}
    assert text(b"".join(reads)) == sim.answer("hi")


def tool_chunks(simulator, fault):
    calls = [ToolCall("pay", {"to": "bob", "amount": 12500}), ToolCall("ping")]
    sim = simulator(faults=[fault], reply=lambda request: Reply(tool_calls=calls))
    return [event["choices"][0] for event in events(ask(sim).data)]


def fragments(choices):
    return [fragment for choice in choices for fragment in choice["delta"].get("tool_calls", ())]


def arguments(choices):
    return "".join(fragment["function"]["arguments"] or "" for fragment in fragments(choices))


def test_cut_tool_call(simulator):
    call = ToolCall("pay", {"to": "bob", "amount": 12500})
    sim = simulator(faults=["cut_tool_call"], reply=lambda request: Reply(tool_calls=[call]))
    assert arguments([event["choices"][0] for event in events(ask(sim).data)]) == '{"to":"bob","amount":125'


@pytest.mark.parametrize(
    ("quirk", "shows"),
    [
        ("tool_no_index", lambda choices: all("index" not in f for f in fragments(choices))),
        ("tool_index_zero", lambda choices: {f["index"] for f in fragments(choices)} == {0}),
        ("tool_index_from_one", lambda choices: {f["index"] for f in fragments(choices)} == {1, 2}),
        ("tool_index_twice", lambda choices: len(choices[1]["delta"]["tool_calls"]) == 2),
        ("tool_no_id", lambda choices: all("id" not in f for f in fragments(choices))),
        ("tool_empty_id", lambda choices: fragments(choices)[1].get("id") == ""),
        ("tool_repeated_name", lambda choices: all("name" in f["function"] for f in fragments(choices))),
        ("tool_finish_stop", lambda choices: choices[-1]["finish_reason"] == "stop"),
        ("tool_null_arguments", lambda choices: fragments(choices)[-1]["function"]["arguments"] is None),
        ("tool_empty_arguments", lambda choices: fragments(choices)[-1]["function"]["arguments"] == ""),
    ],
)
def test_tool_quirks(simulator, quirk, shows):
    choices = tool_chunks(simulator, quirk)
    assert shows(choices) and not shows(tool_chunks(simulator, None))
    assert json.loads(arguments(choices).removesuffix("{}")) == {"to": "bob", "amount": 12500}


def test_each_prompt_has_its_own_place_in_the_script(simulator):
    sim = simulator(faults=[500, None, 503])
    assert [ask(sim, prompt).status for prompt in "abaaab"] == [500, 500, 200, 503, 200, 200]
    assert sim.statistics().requests_per_prompt == {"a": 4, "b": 2}


def test_faults_by_function(simulator):
    sim = simulator(faults=lambda request: 400 if (request.prompt, request.attempt) == ("b", 2) else None)
    assert [ask(sim, prompt).status for prompt in "abab"] == [200, 200, 200, 400]


def test_chance_repeats_in_any_order_and_spares_a_prompt_in_the_end(simulator):
    def outcomes(prompts):
        sim = simulator("flaky", tokens=1, first_token_delay=0, fault_kinds=[500], max_faults_in_a_row=2)
        return {prompt: "".join(str(ask(sim, prompt).status)[0] for _ in range(6)) for prompt in prompts}

    prompts = [str(number) for number in range(40)]
    first = outcomes(prompts)
    assert first == outcomes(reversed(prompts))
    assert 0.2 < "".join(first.values()).count("5") / 240 < 0.4
    assert not any("555" in statuses for statuses in first.values())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"faults": ["rset"]}, "unknown fault 'rset'; choose from reset"),
        ({"faults": "reset"}, "must be a list"),
        ({"quirks": ["reset"]}, "belongs in faults"),
        ({"fault_rate": 30}, "fault_rate must be from 0 to 1"),
        ({"tokens_per_second": 0}, "above zero"),
        ({"prefill": "yes"}, "prefill must be one of"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Simulator(**options)
