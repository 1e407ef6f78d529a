"""The table of what is done after each kind of cut, on the wire."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tenacity import stop_after_attempt, wait_fixed

from streamkit_engine import Retry, Timeouts
from streamkit_engine.relay import silence
from streamkit_engine.testing import Fault, FaultKind
from tests.relay.support import PATHS, chat, decoded, events_in, post, question, sse, stream, until

CHAT = PATHS["openai"]
LONG = "This is more than a few words, so it may not come again. "
END = chat(finish="stop"), b"[DONE]"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = {
    "openai": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    "openai-responses": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    "anthropic": [{"name": "weather", "input_schema": SCHEMA}],
    "gemini": [{"functionDeclarations": [{"name": "weather", "parametersJsonSchema": SCHEMA}]}],
}


def asked(sim):
    return [each for each in sim.requests if "x-streamkit-probe" not in each.headers]


@pytest.mark.parametrize("format", PATHS)
@pytest.mark.parametrize("fault", ["cut_tool_call", "not_streamed"])
def test_a_tool_call_reaches_the_caller_whole_and_once(simulator, proxy, http, format, fault):
    sim = simulator(tool_steps=1, faults=[fault])
    url = proxy(("sim", sim.url)).url + PATHS[format]
    got, uncut = (post(http, url, question(format) | {"tools": TOOLS[format]}) for _ in range(2))
    [call], [same] = (decoded(format, each.body).tool_calls for each in (got, uncut))
    assert (call.name, call.args, got.headers["content-type"][:17]) == (
        "weather",
        same.args,
        "text/event-stream",
    )


@pytest.mark.parametrize("format", ["openai", "anthropic"])
@pytest.mark.parametrize("prefix", ["", "/whole"])
@pytest.mark.parametrize(("prefill", "resume"), [("continue", "auto"), ("echo", "auto"), ("echo", "prefill")])
def test_a_continued_reply_is_the_uncut_one(simulator, proxy, http, format, prefix, prefill, resume):
    cuts = [Fault("eof", after=20), Fault("close", after=25 if prefill == "echo" else 5)]
    sim = simulator(tokens=60, prefill=prefill, faults=cuts)
    running = proxy(("sim", sim.url), resume=resume)
    usage = {"stream_options": {"include_usage": True}} if format == "openai" else {}
    body = question(format, max_tokens=40, **usage)
    got, uncut = (post(http, running.url + prefix + PATHS[format], body).body for _ in range(2))
    state, same = decoded(format, got), decoded(format, uncut)
    assert (state.text, state.done.finish_reason) == (same.text, "length")
    assert [each.get("type") for each in events_in(got)] == [each.get("type") for each in events_in(uncut)]
    assert len({each.get("id") for each in events_in(got)}) == 1
    assert got.count(b'"role"') == 1
    assert [(cut.remedy, cut.outcome) for cut in running.cuts] == [("continued", "healed")] * 2
    if prefill == "continue":
        assert state.usage.output_tokens == same.usage.output_tokens


def test_a_continuation_that_goes_straight_to_a_tool_call_gets_the_next_block(scripted, proxy, http):
    def block(index, start, delta):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    opening = {"type": "message_start", "message": {"id": "m", "content": []}}
    text = {"type": "text", "text": ""}, {"type": "text_delta", "text": LONG}
    call = {"type": "tool_use", "id": "t", "name": "f"}, {"type": "input_json_delta", "partial_json": "{}"}
    end = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}, {"type": "message_stop"}
    whole = [opening, *block(0, *text), *block(1, *call), *end]
    provider = scripted(stream(sse(*whole[:6])), stream(sse(opening, *block(0, *call), *end)))
    url = proxy(("anthropic", provider.url), resume="prefill").url
    assert events_in(post(http, url + PATHS["anthropic"], question("anthropic")).body) == whole
    assert provider.seen[1].json["messages"][-1]["role"] == "assistant"


@pytest.mark.parametrize(
    ("first", "params", "second", "text"),
    [
        (["Hi", " th"], {}, ["H", "i the", "re"], "Hi there"),
        ([LONG], {"temperature": 0}, [LONG[:9], LONG[9:] + "Yes"], LONG + "Yes"),
        ([LONG], {"seed": 1}, [LONG], LONG),
        ([LONG], {"seed": 1}, [LONG[:-3] + "!!! More"], None),
        ([LONG], {"seed": 1}, [LONG[:-3]], None),
        ([LONG], {}, None, None),
    ],
)
def test_a_restart_is_swallowed_while_it_is_the_same(scripted, proxy, http, first, params, second, text):
    again = [chat(each, id="second") for each in second or ()]
    provider = scripted(stream(sse(*map(chat, first))), stream(sse(*again, *END)))
    got = post(http, proxy(("openai", provider.url)).url + CHAT, question("openai", **params))
    state = decoded("openai", got.body)
    assert (state.text, got.broken) == (text or "".join(first), text is None)
    assert len(provider.seen) == 1 + bool(second)
    assert b"second" not in got.body
    assert (
        state.done
        if text
        else state.error.retryable and events_in(got.body)[-1]["error"]["type"] == "server_error"
    )


def test_a_few_words_that_do_not_come_again_are_continued(simulator, proxy, http):
    sim = simulator(faults=[Fault("different_retry", after=3)])
    running = proxy(("sim", sim.url))
    got = post(http, running.url + CHAT, question("openai"))
    first, _, last = asked(sim)
    text = decoded("openai", got.body).text
    assert not got.broken and text.startswith(last.body["messages"][-1]["content"]) and len(text) > 100
    assert first.tokens_sent == 3 and running.cuts[0].remedy == "continued"


def test_a_restarted_response_has_one_id_which_can_be_used_again(simulator, scripted, proxy, http):
    sim, path, body = simulator(), PATHS["openai-responses"], question("openai-responses", temperature=0)
    first, second = (post(http, sim.url + path, body).body for _ in range(2))
    provider = scripted(stream(first[: len(first) // 3]), stream(second))
    url = proxy(("openai", provider.url)).url + path
    events = events_in(post(http, url, body).body)
    known, real = (events_in(each)[-1]["response"] for each in (first, second))
    assert events[-1]["response"] == known and known["id"] != real["id"]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert {each["item_id"] for each in events if "item_id" in each} == {known["output"][0]["id"]}

    post(http, url, body | {"previous_response_id": known["id"], "input": known["output"]})
    assert provider.seen[-1].json["previous_response_id"] == real["id"]
    assert provider.seen[-1].json["input"] == real["output"]
    http.get(f"{url}/{known['id']}")
    assert real["id"] in provider.seen[-1].line


def test_a_background_response_is_replayed_and_never_made_twice(simulator, proxy, http):
    sim, format = simulator(faults=["reset"]), "openai-responses"
    got = post(http, proxy(("openai", sim.url)).url + PATHS[format], question(format, background=True))
    assert decoded(format, got.body).text == sim.answer("Hello") and not got.broken
    assert [each.method for each in sim.requests] == ["POST", "GET"]


@pytest.mark.parametrize("ending", [[], [b"[DONE]"]])
def test_a_reply_is_not_whole_until_all_its_choices_are(scripted, proxy, http, ending):
    start = chat("a"), chat("b", index=1), chat(finish="stop")
    whole = sse(*start, chat("c", index=1), chat(finish="stop", index=1), b"[DONE]")
    provider = scripted(*[stream(sse(*start, *ending))] * 2, stream(whole))
    url = proxy(("openai", provider.url)).url
    assert post(http, url + CHAT, question("openai", n=2)).broken
    assert post(http, f"{url}/whole{CHAT}", question("openai", n=2)).body == whole


@pytest.mark.parametrize("reason", ["a_new_word", "cancelled"])
def test_a_finish_reason_that_a_retry_would_not_cure_is_the_callers_to_judge(scripted, proxy, http, reason):
    body = sse(chat("Hi"), chat(finish=reason), b"[DONE]")
    provider = scripted(stream(body))
    got = post(http, proxy(("openai", provider.url)).url + CHAT, question("openai"))
    assert (got.body, got.broken, len(provider.seen)) == (body, False, 1)


def test_a_failure_that_is_named_as_a_finish_reason_is_never_shown(scripted, proxy, http):
    provider = scripted(
        stream(sse(chat("Hi"), chat(finish="error"), b"[DONE]")), stream(sse(chat("Hi you"), *END))
    )
    got = post(http, proxy(("openai", provider.url)).url + CHAT, question("openai"))
    assert decoded("openai", got.body).text == "Hi you" and b"error" not in got.body


def test_a_reply_that_lacks_only_its_trailer_is_closed_for_it(scripted, proxy, http):
    body = sse(chat("Hi"), chat(finish="stop"))
    provider = scripted(stream(body + b'data: {"usage', cut=True))
    got = post(http, proxy(("openai", provider.url)).url + CHAT, question("openai"))
    assert (got.body, got.broken, len(provider.seen)) == (body + sse(b"[DONE]"), False, 1)


@pytest.mark.parametrize("format", PATHS)
def test_a_reply_that_is_not_streamed_is_retried(simulator, proxy, http, format):
    sim = simulator(faults=["reset", "html_body", "error_body", 503, "empty_body"])
    path = PATHS[format].replace("streamGenerateContent?alt=sse", "generateContent")
    got = post(http, proxy(("sim", sim.url)).url + path, question(format) | {"stream": False})
    assert decoded(format, got.body).text == sim.answer("Hello") and json.loads(got.body)


@pytest.mark.parametrize(
    ("format", "params"),
    [
        ("openai-responses", {"conversation": "conv_1"}),
        ("openai-responses", {"tools": [{"type": "mcp"}]}),
        ("openai-responses", {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
        ("anthropic", {"mcp_servers": [{"name": "shop"}]}),
        ("anthropic", {"tools": [{"type": "a_new_hosted_tool"}]}),
        ("gemini", {"tools": [{"mcpServers": []}]}),
    ],
)
def test_a_request_with_effects_is_sent_again_only_if_it_was_turned_away(
    simulator, proxy, http, format, params
):
    faults = {"429": [429], "500": [500], "stale": ["stale_connection"], "cut": [Fault("eof", after=0)]}
    sim = simulator(faults=lambda request: (faults.get(request.prompt, []) + [None] * 9)[request.attempt - 1])
    url = proxy(("sim", sim.url)).url + "/whole" + PATHS[format]
    for prompt, status, requests in ("429", 200, 2), ("500", 500, 1), ("stale", 502, 1), ("cut", 502, 1):
        post(http, url, question(format, "leave a connection open"))
        got = post(http, url, question(format, prompt) | params)
        assert (got.status, sim.statistics().requests_per_prompt[prompt]) == (status, requests)
        assert got.headers.get("x-should-retry") == (None if status == 200 else "false")


def test_a_refusal_comes_back_as_it_was_and_is_not_retried_twice_over(scripted, proxy, http):
    head = "429 Too Many\r\nx-ratelimit-remaining-tokens: 7\r\nset-cookie: a\r\nset-cookie: b"
    spent, busy = b'{"error": {"code": "insufficient_quota", "new": 1}}', b"<html>busy</html>"
    provider = scripted(lambda seen: stream(spent, head=head) if b"spent" in seen.body else stream(b"{}"))
    url = (
        proxy(("openai", provider.url), retry=Retry(stop=stop_after_attempt(2), wait=wait_fixed(0))).url
        + CHAT
    )
    for _ in range(12):
        got = post(http, url, question("openai", "spent"))
        assert (got.status, got.body, got.headers["x-ratelimit-remaining-tokens"]) == (429, spent, "7")
        assert got.headers.get_list("set-cookie") == ["a", "b"]
    assert len(provider.seen) == 12

    hello = stream(sse(chat("Hi"), *END))
    provider.replies = [
        lambda seen: hello if seen.header("x-streamkit-probe") else stream(busy, head="503 No")
    ]
    got = post(http, url, question("openai"))
    assert (got.status, got.body, got.headers["x-should-retry"]) == (503, busy, "false")


def test_an_outage_is_waited_out_and_probed_with_the_callers_key_and_model(simulator, proxy, http):
    sim = simulator(api_key="the-callers-key")
    url = proxy(("openai", sim.url), retry=Retry(stop=stop_after_attempt(3), wait=wait_fixed(0))).url + CHAT
    sim.outage(0.4)
    got = post(
        http, url, question("openai", model="theirs"), headers={"authorization": "Bearer the-callers-key"}
    )
    assert decoded("openai", got.body).text == sim.answer("Hello")
    probes = [each for each in sim.requests if "x-streamkit-probe" in each.headers]
    assert {(each.body["model"], each.headers["authorization"]) for each in probes} == {
        ("theirs", "Bearer the-callers-key")
    }


def test_one_keys_outage_stops_nobody_else(scripted, proxy, http):
    hello = stream(sse(chat("Hi"), *END))
    provider = scripted(
        lambda seen: stream(b"{}", head="503 No") if seen.header("x-api-key") == "a" else hello
    )
    running = proxy(("openai", provider.url))
    with pytest.raises(Exception, match="timed out"):
        post(http, running.url + CHAT, question("openai"), headers={"x-api-key": "a"}, timeout=0.3)
    assert post(http, running.url + CHAT, question("openai"), headers={"x-api-key": "b"}).status == 200
    assert [each.header("x-api-key") for each in provider.seen].count("b") == 1


@pytest.mark.parametrize("format", PATHS)
def test_a_refusal_after_the_status_line_is_an_error_event(scripted, proxy, http, format, monkeypatch):
    monkeypatch.setattr(silence, "QUIET", 0.01)
    refusal = stream(b'{"error": {"message": "Too long."}}', head="400 No")
    provider = scripted([lambda: time.sleep(0.2), *refusal])
    got = post(http, proxy(("sim", provider.url)).url + PATHS[format], question(format))
    error = decoded(format, got.body).error
    assert (got.status, got.broken, error.message, error.retryable) == (200, True, "Too long.", False)


def test_a_caller_who_leaves_closes_the_upstream(simulator, proxy, http):
    sim = simulator(faults=["silent_stall"])
    running = proxy(("openai", sim.url))
    with http.stream("POST", running.url + CHAT, json=question("openai")) as reply:
        next(reply.iter_bytes())
    until(lambda: running.tally.requests == {"left": 1} and sim.statistics().streams_open == 0)


def test_a_slow_caller_holds_up_the_provider_and_nobody_else(scripted, proxy, http):
    event = sse(chat("word " * 20_000))
    provider = scripted(stream(*[event] * 400, sse(*END)), stream(sse(chat("Hi"), *END)))
    running = proxy(("openai", provider.url), timeouts=Timeouts(idle=0.4))
    with http.stream("POST", running.url + CHAT, json=question("openai")) as slow:
        time.sleep(0.6)  # longer than the idle limit, which must not take this for a stall
        assert provider.sent < 250 * len(event)  # the kernel's buffers take some megabytes
        assert decoded("openai", post(http, running.url + CHAT, question("openai")).body).text == "Hi"
        assert slow.read() == event * 400 + sse(*END)
    assert not running.cuts


def test_a_pool_shares_the_load_and_finishes_what_a_dead_member_began(simulator, proxy, http):
    keys = "the-first-key", "the-second-key"
    sims = [
        simulator(api_key=key, faults=lambda request: "reset" * (request.prompt == "cut") or None)
        for key in keys[:1]
    ]
    sims.append(simulator(api_key=keys[1]))
    running = proxy(*(("vllm", sim.url, key) for sim, key in zip(sims, keys, strict=True)), token="token")
    for prompt in ("cut", *"abcde"):
        got = post(
            http, running.url + CHAT, question("openai", prompt), headers={"authorization": "Bearer token"}
        )
        assert decoded("openai", got.body).text == sims[0].answer(prompt)
    assert [cut.remedy for cut in running.cuts] == ["continued"]
    for sim, key in zip(sims, keys, strict=True):
        assert len(asked(sim)) >= 2 and {each.headers["authorization"] for each in sim.requests} == {
            f"Bearer {key}"
        }


def test_a_stored_response_is_followed_up_at_the_member_that_has_it(simulator, proxy, http):
    sims, format = [simulator(), simulator()], "openai-responses"
    url = proxy(*(("openai", sim.url) for sim in sims)).url + PATHS[format]
    id = events_in(post(http, url, question(format)).body)[-1]["response"]["id"]
    for _ in range(2):
        post(http, url, question(format, previous_response_id=id))
    assert [len(sim.requests) for sim in sims] == [3, 0]


@pytest.mark.parametrize("after", [25, 40, 45])
def test_cut_thinking_is_continued(simulator, proxy, http, after):
    sim = simulator(
        reasoning_tokens=40, tokens=20, reasoning_prefill="continue", faults=[Fault("reset", after=after)]
    )
    running = proxy(("llamacpp", sim.url))
    got, uncut = (
        decoded("openai", post(http, running.url + CHAT, question("openai")).body) for _ in range(2)
    )
    assert (got.reasoning, got.text) == (uncut.reasoning, uncut.text) and got.done
    assert [each.tokens_sent for each in asked(sim)] == [after, 60 - after, 60]


def test_a_continuation_must_go_on_with_the_whitespace_that_was_shown(scripted, proxy, http):
    provider = scripted(
        *(stream(sse(*each)) for each in [[chat(LONG)], [chat("\nNo"), *END], [chat(" Yes"), *END]])
    )
    got = post(http, proxy(("vllm", provider.url), resume="prefill").url + CHAT, question("openai"))
    assert decoded("openai", got.body).text == LONG + "Yes" and not got.broken


def test_a_refused_continuation_is_not_blamed_on_the_caller(scripted, proxy, http):
    provider = scripted(stream(sse(chat(LONG))), stream(b"{}", head="400 No prefill"))
    got = post(http, proxy(("vllm", provider.url), resume="prefill").url + CHAT, question("openai"))
    assert got.broken and decoded("openai", got.body).error.retryable and len(provider.seen) == 2


def test_a_rate_limit_is_found_and_costs_no_attempts(simulator, proxy, http):
    sim = simulator(request_limit=24, tokens=2)
    url = proxy(("openai", sim.url), retry=Retry(stop=stop_after_attempt(3))).url + CHAT
    with ThreadPoolExecutor(30) as threads:
        got = list(threads.map(lambda n: post(http, url, question("openai", str(n))), range(30)))
    assert [decoded("openai", each.body).text for each in got] == [sim.answer(str(n)) for n in range(30)]


def test_odd_tool_fragments_pass_as_they_are(simulator, proxy, http):
    sim = simulator(tool_steps=1, faults=lambda request: request.prompt)
    url = proxy(("openai", sim.url)).url

    def shape(base, quirk):
        body = post(http, base + CHAT, question("openai", quirk, tools=TOOLS["openai"])).body
        return re.sub(rb'"(id|obfuscation|created)":[^,}]+', b"", body)

    for quirk in (kind.value for kind in FaultKind if kind.startswith("tool_")):
        assert shape(url, quirk) == shape(f"{url}/whole", quirk) == shape(sim.url, quirk)


def test_a_restart_is_joined_where_every_event_has_a_finish_reason(scripted, proxy, http):
    events = [chat(each, finish="stop") for each in "abcde"]
    provider = scripted(stream(sse(*events[:4]), cut=True), stream(sse(*events, b"[DONE]")))
    got = post(http, proxy(("openai", provider.url)).url + CHAT, question("openai"))
    assert decoded("openai", got.body).text == "abcde" and not got.broken
