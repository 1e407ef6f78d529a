import threading

import pytest

from streamkit_engine import Agent, Chat, ConfigError, tool
from streamkit_engine.testing import Fault, Reply
from tests.agents.support import FORMATS, calling, client, until

pytestmark = pytest.mark.anyio


def said(messages):
    return [(message.role, message.text) for message in messages]


class Model:
    """Calls `work` when told to, and otherwise answers with a count of the requests."""

    def __init__(self):
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        if request.prompt == "work" and request.step == 0:
            return calling("work")
        return f"answer {len(self.requests)} is here"


async def test_send_regenerate_and_reset(simulator):
    async with client(simulator(reply=(model := Model()))) as llm, Chat(llm, system="Be kind.") as chat:
        with pytest.raises(ConfigError, match="no message"):
            chat.regenerate()
        await chat.send("one").wait()
        await chat.send("two").wait()
        await chat.regenerate().wait()
        asked = [("user", "one"), ("assistant", "answer 1 is here"), ("user", "two")]
        assert said(model.requests[-1].messages) == [("system", "Be kind."), *asked]
        assert said(chat.messages) == [*asked, ("assistant", "answer 3 is here")]
        chat.reset()
        chat.send("three")
    assert said(chat.messages) == [("user", "three"), ("assistant", "answer 4 is here")]


async def test_a_new_message_supersedes_a_turn_which_keeps_its_text(simulator):
    sim = simulator(
        reply=(model := Model()), faults=lambda r: Fault("stall", after=2) if r.prompt == "one" else None
    )
    async with client(sim) as llm, Chat(llm) as chat:
        first = chat.send("one")
        await until(lambda: first.text == "answer 1")
        chat.send("never begun")
        await chat.send("two").wait()
    assert first.status == "aborted"
    before = [("user", "one"), ("assistant", "answer 1")]
    assert said(model.requests[-1].messages) == [*before, ("user", "never begun\n\ntwo")]
    assert said(chat.messages)[:4] == [*before, ("user", "never begun"), ("user", "two")]


@pytest.mark.parametrize("preset", FORMATS)
async def test_a_late_result_stays_with_its_own_turn(simulator, preset):
    began, release = threading.Event(), threading.Event()

    def work():
        began.set()
        release.wait(20)
        return "late"

    sim = simulator(reply=(model := Model()), reasoning_tokens=2)
    async with client(sim, preset) as llm, Chat(Agent(llm, [work])) as chat:
        chat.send("work")
        await until(began.is_set)
        (await chat.send("never mind").wait()).result()
        assert "Outcome unknown" in model.requests[-1].messages[2].text
        release.set()
        await until(lambda: chat.messages[2].tool_results[0].result == "late")
        (await chat.send("and?").wait()).result()
    assert "late" in model.requests[-1].messages[2].text
    assert [message.role for message in chat.messages] == ["user", "assistant", "tool"] + [
        "user",
        "assistant",
    ] * 2


async def test_a_call_that_waited_for_approval_is_answered_as_not_run(simulator):
    work = tool(lambda: 1 / 0, name="work", approval=True)
    async with client(simulator(reply=(model := Model()))) as llm, Chat(Agent(llm, [work])) as chat:
        stream = chat.send("work")
        await until(lambda: stream.approvals)
        (await chat.send("no").wait()).result()
    assert "was not run" in model.requests[-1].messages[2].text


@pytest.mark.parametrize("preset", FORMATS)
async def test_empty_failed_and_cut_turns_leave_a_valid_history(simulator, preset):
    replies = {"empty": Reply(""), "cut": calling("work", amount="1" * 200), "last": "Fine."}
    sim = simulator(
        reply=lambda r: replies.get(r.prompt.split()[-1]), faults=lambda r: 400 if r.prompt == "bad" else None
    )
    async with client(sim, preset) as llm, Chat(llm, max_tokens=5) as chat:
        statuses = [(await chat.send(text).wait()).status for text in ("bad", *replies)]
    assert statuses == ["error", "done", "done", "done"]


@pytest.mark.parametrize("preset", FORMATS)
async def test_a_saved_history_carries_on_with_its_signatures(simulator, preset, tmp_path):
    async with client(simulator(reply=(model := Model()), reasoning_tokens=2), preset) as llm:
        agent = Agent(llm, [tool(lambda: "worked", name="work")])
        async with Chat(agent) as chat:
            chat.send("work")
        chat.save(tmp_path / "chat.json")
        async with Chat(agent) as again:
            again.load(tmp_path / "chat.json")
            assert again.messages == chat.messages
            (await again.send("more").wait()).result()
    assert [turn.role for turn in model.requests[-1].messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["chat.json"]


@pytest.mark.parametrize("content", ["", "[]", '{"version": 2, "turns": []}'])
async def test_a_file_that_is_no_chat_is_refused_and_the_history_kept(simulator, tmp_path, content):
    (tmp_path / "x").write_text(content)
    async with client(simulator()) as llm, Chat(llm) as chat:
        await chat.send("Hi").wait()
        with pytest.raises(ConfigError, match="is not a chat"):
            chat.load(tmp_path / "x")
    assert len(chat.messages) == 2


async def test_a_regeneration_that_cannot_start_loses_no_turn(simulator):
    async with client(simulator(reply=Model())) as llm, Chat(llm) as chat:
        chat.send("one")
    with pytest.raises(RuntimeError):
        chat.regenerate()
    assert said(chat.messages) == [("user", "one"), ("assistant", "answer 1 is here")]
