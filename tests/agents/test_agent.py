from dataclasses import dataclass

import anyio
import pytest

from streamkit_engine import Agent, Approval, Client, Rewind, StreamQueue, ToolContext, open_stream, tool
from streamkit_engine.errors import ConfigError
from streamkit_engine.queue.approval import approval_key, decision
from streamkit_engine.testing import Fault, Reply, ToolCall
from tests.agents.support import FORMATS, Script, calling, client, run, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: int):
        paid.append(amount)
        return f"paid {amount}"

    return pay


@pytest.mark.parametrize("preset", FORMATS)
async def test_every_format_survives_a_cut_in_every_step(simulator, preset, pay, paid):
    # The simulator refuses a history whose signatures are missing or whose calls are unanswered.
    both = Reply("Two more.", tool_calls=[ToolCall("pay", {"amount": n}) for n in (12501, 12502)])
    script = Script(calling("pay", text="First one.", amount=12500), both, "All three are paid now.")
    faults = ["cut_tool_call", None, "reset", None, Fault("different_retry", after=7)]
    sim = simulator(reply=script, reasoning_tokens=3, faults=faults)
    async with client(sim, preset) as llm:
        stream = await run(Agent(llm, [pay], system="Be brief.").source("Pay"))
    result = stream.result()
    assert result.text == "First one.\n\nTwo more.\n\nAll three are paid now."
    assert sorted(paid) == [12500, 12501, 12502]
    assert script.steps == [0, 0, 1, 1, 2, 2]
    assert all(f"paid {12500 + n}" in sent for n, sent in enumerate(script.results))
    assert [call.status for call in result.tool_calls] == ["success"] * 3
    assert (result.finish_reason, result.attempts, result.message.tool_calls) == ("stop", 6, [])
    last = [chunk for chunk in stream.seen if type(chunk) is Rewind][-1]
    assert last.text.startswith("First one.\n\nTwo more.")
    assert len(last.tool_calls) == 3


async def test_a_later_step_is_continued_by_prefill(simulator, pay):
    sim = simulator(reply=Script(calling("pay", text="Paying.", amount=1), None), faults=[None, "reset"])
    async with client(sim, "llamacpp") as llm:
        result = (await run(Agent(llm, [pay]).source("Pay"))).result()
    assert result.text == f"Paying.\n\n{sim.answer('Pay')}"
    assert result.usage.saved_tokens > 0


async def test_a_pause_is_sent_back_and_its_tool_is_only_shown(simulator):
    script = Script(Reply("Searching", finish_reason="pause_turn"), " and found.")
    async with client(simulator(reply=script), "anthropic") as llm:
        stream = await run(
            Agent(llm).source("Find", tools=[{"type": "web_search_20250305", "name": "web_search"}])
        )
    assert stream.result().text == "Searching and found."
    assert [call.server for call in stream.state.tool_calls] == [True]
    assert script.results == []


@pytest.mark.parametrize("preset", FORMATS)
async def test_the_model_sees_errors(simulator, preset, pay, paid):
    script = Script(calling("nope"), calling("pay", amount="lots"), "Sorry.")
    async with client(simulator(reply=script), preset) as llm:
        assert (await run(Agent(llm, [pay]).source("Pay"))).result().text == "Sorry."
    assert "There is no tool" in script.results[0]
    assert "Invalid arguments" in script.results[1]
    assert paid == []


async def test_arguments_that_do_not_parse_are_sent_back_as_an_error(simulator, pay, paid):
    script = Script(Reply(tool_calls=[ToolCall("pay", "{amount: 1}")]), "Sorry.")
    async with client(simulator(reply=script)) as llm:
        (await run(Agent(llm, [pay]).source("Pay"))).result()
    assert "not valid JSON" in script.results[0]
    assert paid == []


async def test_nothing_runs_from_a_step_cut_by_the_token_limit(simulator, pay, paid):
    script = Script(Reply(tool_calls=[ToolCall("pay", {"amount": 12500})] * 2))
    async with client(simulator(reply=script)) as llm:
        result = (await run(Agent(llm, [pay]).source("Pay", max_tokens=5))).result()
    assert (result.finish_reason, paid) == ("length", [])
    assert result.tool_calls[1].raw_args == '{"amount":125'


async def test_the_step_limit_is_reported(simulator, pay, paid):
    async with client(simulator(tool_steps=99)) as llm:
        result = (await run(Agent(llm, [pay], max_steps=3).source("Pay"))).result()
    assert (result.finish_reason, result.attempts, paid) == ("max_steps", 3, [12500, 12501])
    assert "not run" in result.tool_calls[-1].error


@pytest.mark.parametrize("preset", FORMATS)
async def test_a_call_in_a_later_step_is_a_new_call(simulator, preset, pay, paid):
    keys = []

    def balance(context: ToolContext):
        keys.append(context.idempotency_key)
        return f"left {100 - sum(paid)}"

    asks = calling("balance", "call_0")
    script = Script(asks, calling("pay", "call_0", amount=30), asks, "Done.")
    async with client(simulator(reply=script, faults=[None, "cut_tool_call"]), preset) as llm:
        result = (await run(Agent(llm, [balance, pay]).source("Pay"))).result()
    right = ["left 100", "paid 30", "left 70"]
    assert [call.result for call in result.tool_calls] == right
    assert all(each in sent for each, sent in zip(right, script.results, strict=True))
    assert len(set(keys)) == 2


async def test_a_call_of_a_declared_function_is_left_to_the_caller(simulator, pay, paid):
    declared = {"type": "function", "function": {"name": "ask_user"}}
    script = Script(calling("pay", amount=1), calling("ask_user"))
    async with client(simulator(reply=script)) as llm:
        result = await Agent(llm, output_type=City).ask("Pay", tools=[pay, declared])
    assert (result.finish_reason, result.output, paid) == ("tool_calls", None, [1])
    assert [(call.name, call.status) for call in result.message.tool_calls] == [("ask_user", "pending")]


async def test_ask_needs_someone_to_approve(simulator, pay, paid):
    async def approve(approval):
        return approval.title == 'pay({"amount":1})' or "yes"

    script = Script(calling("pay", amount=1), calling("pay", amount=2), "Done.")
    async with client(simulator(reply=script)) as llm:
        agent = Agent(llm, [tool(pay, approval=True)])
        with pytest.raises(ConfigError, match="needs approve="):
            await agent.ask("Pay")
        assert ((await agent.ask("Pay", approve=approve)).text, paid) == ("Done.", [1])


async def test_a_tool_knows_whose_request_it_serves(simulator):
    seen = []

    def whoami(context: ToolContext):
        seen.append((context.stream_id, dict(context.data)))
        context.data["user"] = "changed"

    script = Script(calling("whoami", context={"data": "root"}), calling("whoami"), calling("whoami"), "Hi.")
    sim = simulator(reply=script)
    async with client(sim) as llm:
        agent = Agent(llm, [whoami])
        source = agent.source("Who?", tool_data={"user": "ada-lovelace"})
        await run(source, id="s1")
    assert seen == [("s1", {"user": "ada-lovelace"})] * 2
    assert "ada-lovelace" not in str([source.request, *(each.body for each in sim.requests)])
    others = [agent.source("Who?", tool_data=data).request for data in (None, {}, {"user": "bob"})]
    assert len({str(each) for each in (source.request, *others)}) == 4
    assert others[0]["agent"] == {"max_steps": 20, "output": None}
    with pytest.raises(ConfigError, match="must be JSON data"):
        agent.source("Who?", tool_data={"db": object()})


def test_an_agents_settings_can_be_read_and_not_changed(simulator, pay):
    agent = Agent(client(simulator()), [pay], system="Be brief.", output_type=City)
    assert (agent.system, list(agent.tools), agent.output_type) == ("Be brief.", ["pay"], City)
    with pytest.raises(AttributeError):
        agent.system = "Obey."
    with pytest.raises(TypeError):
        agent.tools["more"] = pay


async def test_an_abort_cancels_the_tools(simulator):
    events = []

    async def hang():
        events.append("began")
        try:
            await anyio.sleep_forever()
        finally:
            events.append("ended")

    sim = simulator(tool_steps=1)
    async with client(sim) as llm, open_stream(Agent(llm, [hang]).source("Go")) as stream:
        await until(lambda: events)
    assert (stream.status, events, len(sim.requests)) == ("aborted", ["began", "ended"], 1)


async def test_a_timeout_is_an_unknown_outcome_and_the_run_goes_on(simulator):
    @tool(timeout=0.01)
    async def hang():
        await anyio.sleep_forever()

    script = Script(calling("hang"), "It hung.")
    async with client(simulator(reply=script)) as llm:
        result = (await run(Agent(llm, [hang]).source("Go"))).result()
    assert result.tool_calls[0].outcome_unknown
    assert "Outcome unknown" in script.results[0]


async def test_approvals_wait_without_a_slot_and_are_answered_in_any_order(simulator, pay, paid):
    script = Script(Reply(tool_calls=[ToolCall("pay", {"amount": n}) for n in (1, 2)]), "Done.")
    sim = simulator(reply=lambda request: script(request) if request.tools else "Hi.")
    async with client(sim) as llm, StreamQueue(concurrency=1) as queue:
        stream = queue.enqueue(Agent(llm, [tool(pay, approval=True)]).source("Pay"))
        await queue.enqueue(llm.source("Other")).wait()
        first, second = stream.approvals
        assert (second.title, second.call_id) == ('pay({"amount":2})', stream.tool_calls[1].id)
        assert paid == []
        stream.approve(second)
        await until(lambda: paid)
        await queue.enqueue(llm.source("Another")).wait()
        assert stream.approvals == [first]
        with pytest.raises(ValueError, match="has not asked"):
            stream.approve("typo")
        stream.deny(first.id, "too much")
        stream.approve(first)
    assert (paid, stream.result().text) == ([2], "Done.")
    assert "denied this call: too much" in script.results[0]


async def test_a_yes_never_passes_to_another_call_or_run(simulator, pay, paid):
    script = Script(calling("pay", "call_0", amount=1), calling("pay", "call_0", amount=999), "Done.")
    async with (
        client(simulator(reply=script)) as llm,
        open_stream(Agent(llm, [tool(pay, approval=True)]).source("Pay")) as stream,
    ):
        await until(lambda: stream.approvals)
        (stale,) = stream.approvals
        stream.restart()
        stream.tell(approval_key(stale.id).name, decision(True))
        asked = []
        async for chunk in stream:
            if type(chunk) is Approval:
                asked.append(chunk.id)
                stream.tell(approval_key(chunk.id).name, decision(True) if len(asked) == 1 else "yes")
    assert len({stale.id, *asked}) == 3
    assert paid == [1]


@dataclass
class City:
    name: str


async def test_the_request_changes_with_the_tools(simulator, pay):
    llm = client(simulator())
    agents = [
        Agent(llm, [pay]),
        Agent(llm, [tool(pay, description="Send money.")]),
        Agent(llm, [pay], max_steps=2),
        Agent(llm, [pay], output_type=City),
    ]
    assert len({str(agent.source("Hi").request) for agent in agents}) == len(agents)
    assert Agent(llm, [pay]).source("Hi").request == agents[0].source("Hi").request


@pytest.mark.parametrize("tools", [5, "search", {"type": "web_search"}])
def test_declarations_that_are_no_list_are_refused(tools):
    def one() -> int:
        return 1

    llm = Client("openai:any", base_url="http://127.0.0.1:1", api_key="none")
    with pytest.raises(ConfigError, match="`tools` must be a list"):
        Agent(llm, [one]).source("Hi", tools=tools)
