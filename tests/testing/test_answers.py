import json

import pytest

from streamkit_engine.testing import Reply, Simulator, ToolCall
from tests.testing.wire import PATHS, PROVIDERS, ask, body_for, deltas, events, fetch, text


def test_answers_depend_on_seed_and_prompt_only():
    assert Simulator().answer("a") == Simulator(fault_rate=0.5).answer("a")
    assert len({Simulator(seed=seed).answer(prompt) for seed in (0, 1) for prompt in "ab"}) == 4


@pytest.mark.parametrize("format", PATHS)
@pytest.mark.parametrize("tokens", [0, 1, 300])
def test_one_token_a_delta(simulator, format, tokens):
    sim = simulator(tokens=tokens)
    received = deltas(ask(sim, "earlier", "reply", "hi", format=format).data)
    assert (len(received), "".join(received)) == (tokens, sim.answer("hi"))
    assert sim.requests[0].tokens_sent == sim.statistics().tokens_generated == tokens


@pytest.mark.parametrize(
    ("format", "reason"),
    [
        ("chat", "length"),
        ("responses", "max_output_tokens"),
        ("anthropic", "max_tokens"),
        ("gemini", "MAX_TOKENS"),
    ],
)
def test_token_limit(simulator, format, reason):
    data = ask(simulator(), format=format, max_tokens=7).data
    assert len(deltas(data)) == 7
    assert f':"{reason}"'.encode() in data


@pytest.mark.parametrize("limit", [3, 50, 80])
def test_ignore_eos_fills_the_token_limit(simulator, limit):
    assert len(deltas(ask(simulator(), max_tokens=limit, ignore_eos=True).data)) == limit


@pytest.mark.parametrize("format", PROVIDERS)
def test_prefill_continues_from_any_character(simulator, format):
    sim = simulator(tokens=8)
    right = sim.answer("hi")
    for prefix in {right[:end].rstrip() for end in range(1, len(right) + 1)}:
        assert prefix + text(ask(sim, "hi", prefix, format=format).data) == right


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [("continue", " 33, 34, 35,"), ("echo", "Sure! 31, 32, 33, 34, 35,"), ("ignore", "30, 31, 32,")],
)
def test_counting_shows_the_prefill_mode_in_any_words(simulator, prefill, expected):
    sim = simulator(prefill=prefill)
    assert text(ask(sim, "Please count from 30 to 40.", "Sure! 31, 32,", max_tokens=6).data) == expected


def test_a_request_marked_as_a_probe_is_spared_the_script(simulator):
    sim = simulator(faults=[500], reasoning_tokens=30, reply=lambda request: "no")
    assert text(ask(sim, "Count from 1 to 3", headers={"X-Streamkit-Probe": "any"}).data) == "1, 2, 3"


def test_being_told_to_continue_overlaps_even_where_prefill_is_refused(simulator):
    sim = simulator(prefill="refuse", reply=lambda request: f"{request.prompt} b c d e f g h")
    assert ask(sim, "a", "a b c d e f").status == 400
    assert text(ask(sim, "a", "a b c d e f", "Your last message was cut off. Go on.").data) == " c d e f g h"


def test_last_event_id(simulator):
    for ignore, start in [(False, 4), (True, 0)]:
        sim = simulator(ignore_last_event_id=ignore)
        whole = deltas(fetch(sim, "/sse?prompt=hi").data)
        again = fetch(sim, "/sse?prompt=hi", headers={"Last-Event-ID": "4"}).data
        assert deltas(again) == whole[start:]
        assert again.startswith(b"id: %d\n" % (start + 1))


@pytest.mark.parametrize("format", PROVIDERS)
def test_an_empty_assistant_turn_is_refused(simulator, format):
    assert ask(simulator(), "hi", "", "again", format=format).status == 400


def test_anthropic_rules(simulator):
    sim = simulator()
    assert b"trailing whitespace" in ask(sim, "hi", "A ", format="anthropic").data
    assert b"max_tokens: Field" in fetch(sim, PATHS["anthropic"], body_for("chat")).data


def test_gemini_wants_its_signature_back(simulator):
    sim = simulator(reply=lambda request: "".join(request.tool_results) or Reply(tool_calls=[ToolCall("f")]))
    (part,) = events(ask(sim, format="gemini").data)[0]["candidates"][0]["content"]["parts"]

    def answer(part):
        body = body_for("gemini")
        result = {"functionResponse": {"name": "f", "response": {"ok": 1}}}
        body["contents"] += [{"role": "model", "parts": [sent]} for sent in (part, {"text": ""})]
        body["contents"].append({"role": "user", "parts": [result]})
        return fetch(sim, PATHS["gemini"], body)

    assert json.loads(text(answer(part).data)) == {"ok": 1}
    assert answer({**part, "thoughtSignature": "AAAA"}).status == 400
    assert answer({"functionCall": part["functionCall"]}).status == 400


@pytest.mark.parametrize("format", PATHS)
def test_awkward_text_arrives_as_written(simulator, format):
    awkward = 'a\u2028b\x85 data: {"x"}\r\n\n 100%b \\ \ud83d !'
    sim = simulator(reply=lambda request: awkward)
    assert "".join(deltas(ask(sim, format=format, model="%s:%b").data)) == awkward


@pytest.mark.parametrize("body", [[], {}, {"model": "m", "messages": 5}, body_for("chat", max_tokens="9")])
def test_a_malformed_request_gets_400(simulator, body):
    assert fetch(simulator(), PATHS["chat"], body).status == 400


def test_a_failing_reply_function_fails_the_block():
    with pytest.raises(ZeroDivisionError), Simulator(reply=lambda request: 1 / 0) as sim:
        status = ask(sim).status
    assert status == 500
