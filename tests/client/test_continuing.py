import anyio
import pytest
from tenacity import stop_after_attempt

from streamkit_engine import Client, Retry, SSEClient, StreamQueue, Text, open_stream, resumable
from streamkit_engine.errors import ProviderError, TooLarge
from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.testing import Fault
from tests.client.asking import QUICKLY, ask, client
from tests.scripts import finished, script

pytestmark = pytest.mark.anyio
CUT = Fault("eof", after=30)
BACKGROUND = {"background": True, "store": True}


def probes(sim):
    return [request for request in sim.requests if (request.prompt or "").startswith("Count from")]


@pytest.mark.parametrize("preset", ["llamacpp", "vllm", "anthropic", "deepseek", "mistral"])
@pytest.mark.parametrize(
    ("prefill", "continued"), [("continue", 1), ("echo", 1), ("ignore", 0), ("refuse", 0)]
)
async def test_auto_is_right_whatever_the_endpoint_does_with_a_prefill(simulator, preset, prefill, continued):
    sim = simulator(prefill=prefill, faults=[CUT])
    async with client(sim, preset) as llm, StreamQueue() as queue:
        streams = {prompt: queue.enqueue(llm.source(prompt, max_tokens=60)) for prompt in "abc"}
    assert len(probes(sim)) == 1
    for prompt, stream in streams.items():
        assert (stream.result().text, stream.attempts) == (sim.answer(prompt), 2)
        assert (stream.usage.saved_tokens, stream.usage.wasted_tokens) == (
            30 * continued,
            30 - 30 * continued,
        )


async def test_a_model_that_copies_the_prefill_is_not_taken_for_an_echo(simulator, monkeypatch):
    copy = ["Here", " goes", ":", " 1", ",", " 2", ",", " 3", ",", " 4", ",", " 5", ",", " 6"]
    monkeypatch.setattr("streamkit_engine.testing.answers.answer", lambda options, prompt: copy[:])
    async with client(simulator(prefill="ignore"), "llamacpp") as llm:
        assert await llm.probe_prefill() == "unsupported"


async def test_each_vendor_is_asked_in_its_own_way(simulator):
    sim = simulator(faults=lambda request: CUT if request.prompt == "hi" and request.prefix is None else None)
    await ask(sim, "vllm")
    assert (
        sim.requests[-1].body["continue_final_message"],
        sim.requests[-1].body["add_generation_prompt"],
    ) == (True, False)
    await ask(sim, "deepseek")
    assert (sim.requests[-1].path, sim.requests[-1].body["messages"][-1]["prefix"]) == (
        "/beta/chat/completions",
        True,
    )


async def test_a_cut_at_any_token_gives_the_uncut_text_under_the_same_token_limit(simulator):
    sim = simulator(
        faults=lambda r: Fault("eof", after=int(r.prompt)) if r.attempt == 1 and r.prompt.isdigit() else None
    )
    async with client(sim, "llamacpp") as llm, StreamQueue() as queue:
        cut = [queue.enqueue(llm.source(str(n), max_tokens=40)) for n in range(1, 41)]
        await anyio.sleep(0)
        for stream in cut:
            await stream.wait()
        uncut = [queue.enqueue(llm.source(str(n), max_tokens=40)) for n in range(1, 41)]
    assert [stream.result().text for stream in cut] == [stream.result().text for stream in uncut]


@pytest.mark.parametrize(
    ("preset", "params", "options"),
    [
        ("openai", {}, {}),
        (
            "llamacpp",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}},
            {},
        ),
        ("anthropic", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, {}),
        ("llamacpp", {}, {"faults": [Fault("eof", after=2)]}),
        ("mistral", {}, {"reasoning_tokens": 5}),
    ],
)
async def test_auto_restarts_without_a_probe_where_continuing_cannot_help(simulator, preset, params, options):
    sim = simulator(**{"faults": [CUT], **options})
    schema = {"type": "object"} if "response_format" in params else None
    assert (await ask(sim, preset, params)).result().text == sim.answer("hi", schema)
    assert len(sim.requests) == 2 and sim.requests[0].body == sim.requests[1].body


@pytest.mark.parametrize(("prefill", "requests"), [("continue", 2), ("echo", 2), ("refuse", 3)])
async def test_prefill_takes_the_users_word(simulator, prefill, requests):
    sim = simulator(prefill=prefill, faults=[CUT])
    assert (await ask(sim, resume="prefill")).result().text == sim.answer("hi")
    assert len(sim.requests) == requests and sim.requests[1].body["messages"][-1]["role"] == "assistant"


async def test_prompt_trims_the_overlap_and_marks_the_result(simulator):
    sim = simulator(faults=[CUT])
    result = (await ask(sim, resume="prompt")).result()
    assert (result.text, result.stitched) == (sim.answer("hi"), True)


@pytest.mark.parametrize("expired", [False, True])
@pytest.mark.parametrize("cut", ["reset", "eof", "eof_in_event"])
async def test_a_background_response_is_reattached_not_paid_for_twice(simulator, expired, cut):
    sim = simulator(faults=[cut], background_expired=expired, reasoning_tokens=5, tokens_per_second=500)
    stream = await ask(sim, "openai-responses", BACKGROUND)
    assert (stream.result().text, stream.usage.total_tokens - stream.usage.input_tokens) == (
        sim.answer("hi"),
        55,
    )
    assert [request.method for request in sim.requests].count("POST") == 1
    assert "starting_after=" in sim.requests[1].path


async def test_abort_cancels_a_background_response(simulator):
    sim = simulator(tokens_per_second=5)
    async with client(sim, "openai-responses") as llm, open_stream(llm.source("hi", **BACKGROUND)) as stream:
        await anext(aiter(stream))
    assert sim.statistics().cancellations == 1


async def test_a_background_response_is_found_again_from_the_journal(simulator, tmp_path):
    sim = simulator(tokens_per_second=40)
    for run in range(2):
        async with (
            SQLiteJournal(tmp_path / "journal") as journal,
            client(sim, "openai-responses") as llm,
            StreamQueue(journal=journal) as queue,
        ):
            stream = queue.enqueue(llm.source("hi", **BACKGROUND), id="a")
            if run == 0:
                await anext(aiter(stream))
                queue.hand_over("a")
    assert stream.result().text == sim.answer("hi")
    assert [request.method for request in sim.requests] == ["POST", "GET"]


@pytest.mark.parametrize("ignored", [False, True])
async def test_last_event_id(simulator, ignored):
    sim = simulator(faults=["eof_in_event"], ignore_last_event_id=ignored)
    async with SSEClient(sim.url, retry=QUICKLY) as gateway:
        stream = await finished(gateway.source("/sse", json={"prompt": "hi"}))
    assert stream.result().text == sim.answer("hi")
    assert "last-event-id" in sim.requests[1].headers
    assert (sim.requests[1].tokens_sent == 50) == ignored


async def test_a_restart_cancels_a_background_response_under_a_journal_too(simulator, tmp_path):
    sim = simulator(tokens_per_second=100)
    async with (
        SQLiteJournal(tmp_path / "journal") as journal,
        client(sim, "openai-responses") as llm,
        open_stream(llm.source("hi", **BACKGROUND), journal=journal) as stream,
    ):
        await anext(aiter(stream))
        stream.restart()
        await stream.wait()
    assert stream.result().text == sim.answer("hi")
    assert sum(request.path.endswith("/cancel") for request in sim.requests) == 1


async def test_a_background_response_that_was_aborted_is_asked_afresh_by_the_next_run(simulator, tmp_path):
    sim = simulator(tokens_per_second=40)
    for run in range(2):
        async with (
            SQLiteJournal(tmp_path / "journal") as journal,
            client(sim, "openai-responses") as llm,
            open_stream(llm.source("hi", **BACKGROUND), journal=journal) as stream,
        ):
            await (stream.wait() if run else anext(aiter(stream)))
    assert stream.result().text == sim.answer("hi")


async def test_a_reply_that_can_be_reattached_is_never_raced(simulator):
    sim = simulator(first_token_delay=0.2)
    async with SSEClient(sim.url) as gateway:
        second = gateway.source("/sse", json={"prompt": "hi"})
        refused = script(ProviderError("no", retryable=False))
        stream = await finished(resumable(refused, fallback=[second], hedge=0.02))
    assert (stream.result().text, len(sim.requests)) == (sim.answer("hi"), 1)


async def test_text_of_one_fallback_is_not_continued_by_another(simulator, tmp_path):
    refusing = simulator(faults=[Fault("status", status=400)] * 2)
    sim = simulator(tokens_per_second=40)
    for model in "first", "second":
        fallback = Client(f"llamacpp:{model}", base_url=sim.url, resume="prefill")
        async with (
            SQLiteJournal(tmp_path / "journal") as journal,
            client(refusing, fallback=[fallback]) as llm,
            StreamQueue(journal=journal) as queue,
        ):
            stream = queue.enqueue(llm.source("hi"), id="a")
            if model == "first":
                async for chunk in stream:
                    if isinstance(chunk, Text):
                        break
                queue.hand_over("a")
    assert stream.result().text == sim.answer("hi")
    assert [turn["role"] for turn in sim.requests[-1].body["messages"]] == ["user"]


async def test_a_background_response_that_may_not_be_read_again_is_cancelled_and_asked_afresh(simulator):
    sim = simulator(faults=[CUT, 403, 403])
    stream = await ask(sim, "openai-responses", BACKGROUND, retry=Retry(stop=stop_after_attempt(2)))
    assert [request.method for request in sim.requests] == ["POST", "GET", "POST", "POST", "POST"]
    assert sim.requests[-1].headers["x-streamkit-probe"] == "health"
    assert (stream.error.status, sim.statistics().cancellations) == (403, 1)


@pytest.mark.parametrize("resume", ["prompt", "prefill"])
async def test_a_polled_background_response_is_the_whole_answer(simulator, resume):
    sim = simulator(faults=["late_error", "eof"], background_expired=True)
    stream = await ask(sim, "openai-responses", BACKGROUND, resume=resume)
    assert stream.result().text == sim.answer("hi")


async def test_a_background_response_over_the_size_limit_is_cancelled(simulator):
    sim = simulator(tokens_per_second=50)
    stream = await ask(sim, "openai-responses", BACKGROUND, max_reply_bytes=6000)
    assert isinstance(stream.error, TooLarge)
    assert sim.statistics().cancellations == 1


@pytest.mark.parametrize(
    ("reply", "finding"),
    [
        (" 5, ", "continues"),  # llama.cpp, build 9222
        ("Here goes: ", "unsupported"),  # the same, with --no-prefill-assistant
        ("Here goes: 1, 2, 3, 4, 5, ", "echoes"),  # the same, when it does not stream
        ("5, 6,", "unsupported"),
    ],
)
async def test_the_probe_reads_what_a_real_server_says(monkeypatch, simulator, reply, finding):
    monkeypatch.setattr("streamkit_engine.testing.answers.answer", lambda options, prompt: [reply])
    async with client(simulator(prefill="ignore"), "llamacpp") as llm:
        assert await llm.probe_prefill() == finding
