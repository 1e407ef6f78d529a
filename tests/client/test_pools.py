"""Several replicas or keys behind one client, through real sockets."""

import json
import socket
from collections import Counter

import pytest

from streamkit_engine import Agent, Client, ConfigError, StreamQueue
from streamkit_engine.cli import main
from streamkit_engine.errors import AuthFailed
from streamkit_engine.testing import Fault
from tests.client.asking import QUICKLY

pytestmark = pytest.mark.anyio


def pool(*members, preset="vllm", **options):
    urls = [getattr(member, "url", member) for member in members]
    return Client(f"{preset}:m", base_url=urls, retry=QUICKLY, **options)


async def job(model, prompts, concurrency=6, **params):
    async with StreamQueue(concurrency) as queue:
        streams = [queue.enqueue(model.source(str(prompt), **params)) for prompt in prompts]
    return streams, queue.statistics()


def asked(sim):
    return [request for request in sim.requests if "x-streamkit-probe" not in request.headers]


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def test_results_and_statistics_say_which_member_answered(simulator):
    sims = [simulator(tokens=3) for _ in range(3)]
    async with pool(*sims) as llm:
        streams, statistics = await job(llm, range(30))
    for stream in streams:
        [record] = stream.result().history
        assert record.endpoint == f"{sims[record.member - 1].url}/v1"
    assert statistics.answered_by == {f"#{n} {sim.url}/v1": len(asked(sim)) for n, sim in enumerate(sims, 1)}


async def test_a_key_goes_only_to_its_own_address(simulator):
    keys = ["the-first-key", "the-second-key"]
    sims = [simulator(api_key=key) for key in keys]
    async with pool(*sims, api_key=keys) as llm:
        await job(llm, range(8))
    for sim, key in zip(sims, keys, strict=True):
        assert {request.headers["authorization"] for request in sim.requests} == {f"Bearer {key}"}


async def test_a_dead_a_limited_and_a_locked_member_fail_no_stream(simulator):
    good, locked = simulator(tokens=3), simulator(api_key="another")
    limited = simulator(faults=lambda request: Fault("status", status=429, retry_after=50))
    async with pool(closed_port(), limited, locked, good) as llm:
        streams, _ = await job(llm, range(100))
    assert [stream.result().text for stream in streams] == [good.answer(str(n)) for n in range(100)]
    assert len(asked(locked)) < 15 and len(asked(limited)) < 25


async def test_a_pool_is_down_only_when_all_are(simulator):
    sim = simulator(api_key="the-right-key")
    async with Client("vllm:m", base_url=sim.url, api_key=["a-wrong-key", "another-wrong-key"]) as llm:
        streams, _ = await job(llm, range(100))
    assert {(type(stream.error), stream.error.fatal) for stream in streams} == {(AuthFailed, True)}
    assert streams[-1].attempts == 0


@pytest.mark.parametrize("prefill", ["continue", "ignore"])
async def test_a_cut_answer_is_continued_on_another_member_that_passes_the_probe(simulator, prefill):
    dying = simulator(tokens=60, faults=[Fault("reset", after=40)])
    other = simulator(tokens=60, prefill=prefill)
    async with pool(dying, other) as llm:
        [stream], _ = await job(llm, ["hi"])
    assert (stream.result().text, [record.member for record in stream.history]) == (
        other.answer("hi"),
        [1, 2],
    )
    assert (stream.usage.saved_tokens > 30) == (prefill == "continue")


async def test_a_background_response_is_fetched_from_the_member_that_began_it(simulator):
    first, second = simulator(faults=["reset"]), simulator()
    async with pool(first, second, preset="openai-responses") as llm:
        [stream], _ = await job(llm, ["hi"], background=True, store=True)
    assert stream.result().text == first.answer("hi")
    assert ([request.method for request in first.requests], second.requests) == (["POST", "GET"], [])


async def test_requests_with_a_long_common_prefix_stay_together(simulator):
    sims = [simulator(tokens=2) for _ in range(3)]
    prompts = [f"{letter} " * 3000 + f"question {n}" for n in range(6) for letter in "abcd"]
    async with pool(*sims) as llm:
        streams, _ = await job(llm, prompts, concurrency=1)
    homes = {(prompt[0], stream.history[0].member) for prompt, stream in zip(prompts, streams, strict=True)}
    assert len(homes) == 4 and {member for _, member in homes} == {1, 2, 3}


async def test_an_agents_steps_stay_on_one_member(simulator):
    def look(city: str):
        return "sunny"

    async with pool(*(simulator(tool_steps=3) for _ in range(3))) as llm:
        streams, _ = await job(Agent(llm, [look]), range(6), concurrency=1)
    steps = [Counter(record.member for record in stream.history) for stream in streams]
    assert {each.most_common(1)[0] for each in steps} == {(1, 4), (2, 4), (3, 4)}


@pytest.mark.parametrize(
    "options", [{"base_url": []}, {"base_url": ["http://127.0.0.1:1"] * 3, "api_key": ["a", "b"]}]
)
def test_lists_that_do_not_pair_up_are_refused(options):
    with pytest.raises(ConfigError):
        Client("vllm:m", **options)


def test_the_command_names_each_key_by_its_variable(simulator, tmp_path, monkeypatch):
    keyed, open_to_all = simulator(api_key="the-first-key"), simulator()
    monkeypatch.setenv("FIRST", "the-first-key")
    monkeypatch.setenv("VLLM_API_KEY", "for-neither")
    (tmp_path / "in.txt").write_text("a\nb\nc\nd\n")
    members = ["--base-url", f"{keyed.url}#FIRST", "--base-url", open_to_all.url]
    assert (
        main(["run", str(tmp_path / "in.txt"), "-o", str(tmp_path / "out"), "--model", "vllm:m", *members])
        == 0
    )
    assert {json.loads(line)["attempts"] for line in (tmp_path / "out").read_text().splitlines()} == {1}
    assert keyed.requests and {request.headers.get("authorization") for request in open_to_all.requests} == {
        None
    }
