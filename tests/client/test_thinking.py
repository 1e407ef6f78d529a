"""A cut in the thinking, or after it: continued where a probe proves that, and right everywhere."""

import json
import random
import subprocess
import sys
import time

import anyio
import pytest
from tenacity import stop_after_attempt

from streamkit_engine import Agent, Done, Reasoning, Retry, Rewind, StreamQueue, StreamState, Text
from streamkit_engine.resume.joins import Join, JoinKind
from streamkit_engine.resume.source import Sink
from streamkit_engine.runtime.slices import TimeSlices
from streamkit_engine.testing import Fault
from tests.client.asking import ask, client
from tests.client.stub import chat_event, sse, stub

pytestmark = pytest.mark.anyio
THINKS = {"reasoning_tokens": 40, "tokens": 20, "reasoning_prefill": "continue"}
IN_THINKING, IN_TEXT = Fault("eof", after=30), Fault("eof", after=50)


def asked(sim):
    return [request for request in sim.requests if "x-streamkit-probe" not in request.headers]


def thought_and_text(stream):
    return stream.result().reasoning, stream.result().text


@pytest.fixture
async def uncut(simulator):
    return thought_and_text(await ask(simulator(**THINKS)))


@pytest.mark.parametrize("cut", [IN_THINKING, IN_TEXT])
@pytest.mark.parametrize("mode", ["continue", "echo", "ignore", "close", "refuse"])
@pytest.mark.parametrize("preset", ["llamacpp", "deepseek"])
async def test_it_is_right_whatever_the_endpoint_does(simulator, uncut, preset, mode, cut):
    sim = simulator(**THINKS | {"reasoning_prefill": mode}, faults=[cut])
    stream = await ask(sim, preset)
    assert thought_and_text(stream) == uncut
    assert (stream.usage.saved_tokens, stream.attempts) == (cut.after * (mode == "continue"), 2)
    assert any(isinstance(chunk, Rewind) for chunk in stream.seen) == (mode != "continue")


async def test_a_cut_at_any_token_ends_at_the_same_token_limit_with_one_set_of_probes(simulator):
    sim = simulator(
        **THINKS,
        faults=lambda r: Fault("eof", after=int(r.prompt)) if r.attempt == 1 and not r.is_probe else None,
    )
    rounds = []
    async with client(sim, "llamacpp") as llm:
        for _ in "cut", "uncut":
            async with StreamQueue() as queue:
                rounds.append([queue.enqueue(llm.source(str(n), max_tokens=50)) for n in range(1, 50)])
    assert [*map(thought_and_text, rounds[0])] == [*map(thought_and_text, rounds[1])]
    assert [request.headers.get("x-streamkit-probe") for request in sim.requests].count("prefill") == 2


async def test_attempts_that_gain_thinking_are_not_counted(simulator, uncut):
    sim = simulator(**THINKS, faults=[Fault("eof", after=after) for after in (10, *[2] * 10)])
    stream = await ask(sim, "llamacpp")
    assert thought_and_text(stream) == uncut and sum(request.tokens_sent for request in asked(sim)) == 60


async def test_another_member_continues_it_only_if_that_one_passes_the_probe(simulator, uncut):
    for mode, generated in ("continue", 30), ("close", 60):
        dying = simulator(**THINKS, faults=[IN_THINKING])
        other = simulator(**THINKS | {"reasoning_prefill": mode})
        assert thought_and_text(await ask(dying, "llamacpp", base_url=[dying.url, other.url])) == uncut
        assert [request.tokens_sent for request in asked(other)] == [generated]


async def test_a_fallback_never_continues_another_models_thinking(simulator, uncut):
    first, second = simulator(**THINKS, seed=1, faults=[IN_THINKING]), simulator(**THINKS)
    once = Retry(stop=stop_after_attempt(1))
    stream = await ask(first, "llamacpp", retry=once, fallback=[client(second, "llamacpp")])
    assert thought_and_text(stream) == uncut and len(second.requests) == 1


@pytest.mark.parametrize("preset", ["anthropic", "gemini", "openai-responses", "openrouter"])
@pytest.mark.parametrize("cut", [IN_THINKING, IN_TEXT])
async def test_signed_thinking_is_never_continued(simulator, preset, cut):
    sim = simulator(**THINKS, faults=[cut])
    assert (await ask(sim, preset)).status == "done"
    assert [request.body for request in sim.requests] == [sim.requests[0].body] * 2


async def test_nor_is_it_behind_a_preset_that_could():
    details = [{"type": "reasoning.text", "text": " 5,", "signature": "s"}]
    with stub(
        lambda _: (200, sse(chat_event("length", reasoning=" 5,", reasoning_details=details)))
    ) as gateway:
        async with client(gateway, "llamacpp") as llm:
            assert await llm.probe_thinking() == []


async def test_a_cut_tool_call_keeps_its_thinking_which_goes_back_whole(simulator):
    def look(city: str):
        return "sunny"

    sim = simulator(**THINKS, tool_steps=1, faults=[Fault("eof", after=41)])
    async with client(sim, "deepseek") as llm:
        result = await Agent(llm, [look]).ask("hi")
    cut, rest, second_step = asked(sim)
    thinking = rest.body["messages"][-1]["reasoning_content"]
    assert [call.result for call in result.tool_calls] == [
        "sunny"
    ] and rest.tokens_sent < 40 < cut.tokens_sent
    assert second_step.body["messages"][1]["reasoning_content"].strip() == thinking


@pytest.mark.parametrize(("renders", "found"), [(True, ["after"]), (False, [])])
async def test_vllm_must_show_that_it_has_read_the_thinking(renders, found):
    def reply(request):
        size = 30 + renders * len(request.body["messages"][-1]["reasoning"].split())
        return 200, sse(chat_event("length", content=" 5,") | {"usage": {"prompt_tokens": size}})

    with stub(reply) as server:
        async with client(server, "vllm") as llm:
            assert await llm.probe_thinking() == found


@pytest.mark.parametrize("template_opens", [True, False])
async def test_sglang_gets_the_opening_tag_only_if_its_template_has_none(template_opens):
    """As in its source: the content follows the template's opening, and its tags set the parser's state."""
    switches, prompts = {"chat_template_kwargs": {"thinking": True}}, []

    def reply(request):
        last = request.body["messages"][-1]
        if last["role"] == "user":
            return 200, sse(chat_event(reasoning_content="Let me think about this for a good while,"))
        prompts.append(
            "<think>\n" * (template_opens and "chat_template_kwargs" in request.body) + last["content"]
        )
        is_thinking = "<think>" in prompts[-1] and "</think>" not in prompts[-1]
        return 200, sse(chat_event("length", **{"reasoning_content" if is_thinking else "content": " 5"}))

    with stub(reply) as server:
        stream = await ask(server, "sglang", switches)
    assert prompts[-1] == "<think>\nLet me think about this for a good while,"
    assert stream.result().reasoning == "Let me think about this for a good while, 5"


def test_the_join_leaves_the_thinking_that_the_model_saw_and_wrote():
    chance = random.Random(17)
    for _ in range(500):
        old, new = ("".join(chance.choices("a \n", k=chance.randint(0, 4))) for _ in range(2))
        sink = Sink(
            "x", StreamState([Reasoning(f"x{old}"), *[Text("\n")] * chance.randint(0, 1)]), TimeSlices()
        )
        join, split = Join(sink, JoinKind.THINKING), chance.randint(0, len(new))
        for chunk in Reasoning(new[:split]), Reasoning(f"{new[split:]}z"), Text("So"):
            join.push([chunk])
        join.close(Done())
        assert (sink.state.reasoning, sink.state.text) == (f"x{old}".rstrip() + f"{new}z", "So")


def test_it_is_continued_after_kill_9(simulator, tmp_path):
    options = THINKS | {"reasoning_tokens": 200}
    sim = simulator(**options, faults=[Fault("stall", after=150)])
    (tmp_path / "in.txt").write_text("hi\n")
    command = [
        sys.executable,
        "-m",
        "streamkit_engine",
        "run",
        "in.txt",
        "-o",
        "out.jsonl",
        "--model",
        "llamacpp:m",
    ]
    with subprocess.Popen([*command, "--base-url", sim.url], cwd=tmp_path) as process:
        while process.poll() is None and not _has_stored_thinking(tmp_path):
            time.sleep(0.02)
        process.kill()
    subprocess.run([*command, "--base-url", sim.url], cwd=tmp_path, check=True)
    row, [_, rest] = json.loads((tmp_path / "out.jsonl").read_text()), asked(sim)
    sent = rest.body["messages"][-1]["reasoning_content"]
    assert row["text"] == sim.answer("hi") and row["reasoning"].startswith(sent)
    assert row["reasoning"] == anyio.run(ask, simulator(**options)).state.reasoning and rest.tokens_sent < 220


def _has_stored_thinking(folder):
    return any(b"reasoning" in path.read_bytes() for path in folder.glob("*.journal*") if path.is_file())
