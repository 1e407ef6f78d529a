"""What a caller gives a client is what is used: no more, no less, and as it was at the time."""

import subprocess
import sys

import pytest
from tenacity import stop_after_attempt, wait_none

from streamkit_engine import (
    Agent,
    Budget,
    Client,
    Message,
    Retry,
    StreamQueue,
    Timeouts,
    open_stream,
    resumable,
)
from streamkit_engine.errors import ProviderError
from streamkit_engine.journal import SQLiteJournal

pytestmark = pytest.mark.anyio


def attempts(count):
    return Retry(stop=stop_after_attempt(count), wait=wait_none())


async def finished(source):
    async with open_stream(source) as stream:
        return await stream.wait()


@pytest.mark.parametrize("with_agent", [False, True])
async def test_one_dict_can_be_reused_for_many_prompts(simulator, tmp_path, with_agent):
    sim = simulator()
    message, stop, streams = {"role": "user"}, [""], {}
    async with (
        Client("openai:m", base_url=sim.url) as llm,
        SQLiteJournal(tmp_path / "journal") as journal,
        StreamQueue(journal=journal) as queue,
    ):
        model = Agent(llm) if with_agent else llm
        for prompt in "abc":
            message["content"] = stop[0] = prompt
            streams[prompt] = queue.enqueue(model.source([message], stop=stop), id=prompt)
    assert {prompt: stream.text for prompt, stream in streams.items()} == {p: sim.answer(p) for p in "abc"}
    assert sorted((request.prompt, *request.body["stop"]) for request in sim.requests) == [
        (prompt, prompt) for prompt in "abc"
    ]


def test_a_messages_own_lists_are_copied_too():
    message = Message("user", "hi", sources=[{"url": "a"}])
    source = Client("sim:fast").source([message])
    message.sources[0]["url"] = "b"
    assert source.request["messages"][0]["sources"] == [{"url": "a"}]


@pytest.mark.parametrize(("own", "requests"), [(attempts(4), 4), (None, 2)])
async def test_a_fallback_has_its_own_retry_or_else_the_firsts(simulator, own, requests):
    first, second = simulator(faults=[400]), simulator(faults=["reset"] * 9)
    fallback = Client("openai:b", base_url=second.url, retry=own)
    async with Client("openai:a", base_url=first.url, retry=attempts(2), fallback=[fallback]) as llm:
        stream = await finished(llm.source("hi"))
    assert stream.status == "error"
    assert [record.model for record in stream.history] == ["openai:a", *["openai:b"] * requests]


@pytest.mark.parametrize("limit", ["first_chunk", "total"])
async def test_a_fallback_has_its_own_timeouts(simulator, limit):
    first, second = simulator(faults=[400]), simulator(first_token_delay=60)
    fallback = Client("openai:b", base_url=second.url, timeouts=Timeouts(**{limit: 0.05}))
    async with Client("openai:a", base_url=first.url, retry=attempts(1), fallback=[fallback]) as llm:
        assert (await finished(llm.source("hi"))).error.code == limit


async def test_a_resumable_fallback_has_its_own_retry():
    def broken():
        raise ConnectionResetError

    source = resumable(broken, retry=attempts(1), fallback=[resumable(broken, retry=attempts(3))])
    assert (await finished(source)).attempts == 4


async def test_the_history_has_an_entry_for_each_attempt_and_is_stored(simulator, tmp_path):
    sim = simulator(faults=[503, "reset"], tokens=20)
    url = sim.url.replace("//", "//user:a-password@") + "/v1?key=a-long-secret"
    for _ in "asked", "from the journal":
        async with (
            Client("openai:m", base_url=url, retry=attempts(3)) as llm,
            SQLiteJournal(tmp_path / "journal") as journal,
            open_stream(llm.source("hi"), id="a", journal=journal) as stream,
        ):
            refused, cut, whole = history = (await stream.wait()).result().history
        assert [record.outcome for record in history] == ["HTTP 503", "ConnectionLost", "done"]
        assert {(record.model, record.endpoint) for record in history} == {("openai:m", f"{sim.url}/v1")}
        assert (
            refused.started <= refused.ended <= cut.started <= cut.first_chunk <= cut.ended <= whole.started
        )
        assert (refused.first_chunk, refused.usage.total_tokens, whole.usage.output_tokens) == (None, 0, 20)
        assert cut.usage.unreported_tokens == stream.usage.unreported_tokens > 0


LIMIT_AFTER = """
import resource, sys, anyio
from streamkit_engine import Client, StreamQueue

async def main():
    async with Client("openai:m", base_url=sys.argv[1]) as llm, StreamQueue(None) as queue:
        streams = [queue.enqueue(llm.source(str(number))) for number in range(int(sys.argv[2]))]
    assert {(stream.status, stream.attempts) for stream in streams} == {("done", 1)}

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 1000))
anyio.run(main)
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
@pytest.mark.parametrize(("streams", "limit"), [(10, 128), (300, 1000)])
def test_the_descriptor_limit_is_raised_only_when_connections_need_it(simulator, streams, limit):
    command = [sys.executable, "-c", LIMIT_AFTER, simulator(first_token_delay=1).url, str(streams)]
    assert int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) == limit


async def test_ask_gives_a_result_a_typed_value_or_the_error(simulator):
    def look(city: str):
        return "sunny"

    replies = {"typed": '{"value": [1]}', "refused": None}
    sim = simulator(
        reply=lambda request: replies.get(request.prompt),
        faults=lambda request: 400 if request.prompt == "refused" else None,
        tool_steps=1,
    )
    async with Client("openai:m", base_url=sim.url) as llm:
        assert (await llm.ask("hi")).text == sim.answer("hi")
        assert (await llm.ask("typed", output_type=list[int])).output == [1]
        assert [call.result for call in (await llm.ask("hi", tools=[look])).tool_calls] == ["sunny"]
        with pytest.raises(ProviderError):
            await llm.ask("refused")


async def test_the_prompt_of_a_cut_attempt_is_counted_as_an_estimate(simulator):
    sim = simulator(faults=["reset", 503, "reset", "reset"])
    async with Client("openai:m", base_url=sim.url, retry=attempts(5)) as llm:
        usage = (await llm.ask("word " * 4000)).usage
        assert (usage.input_tokens, usage.unreported_input_tokens) == (5004, pytest.approx(15000, rel=0.01))
        async with open_stream(llm.source("more " * 4000), budget=Budget(stream=8000)) as stream:
            assert (await stream.wait()).error.code == "stream"
