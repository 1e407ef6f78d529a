from dataclasses import dataclass

import anyio
import msgspec
import pytest

from benchmarks.agents import kill_experiment
from streamkit_engine import Agent, StreamState, ToolContext, open_stream, tool
from streamkit_engine.agents.steps import Step
from streamkit_engine.batch.result_row import output_row
from streamkit_engine.journal import SQLiteJournal
from tests.agents.support import Script, Tape, calling, client, run, until


@pytest.mark.anyio
@pytest.mark.parametrize(("preset", "idempotent"), [("anthropic", False), ("openai", True)])
async def test_a_crash_after_any_write_repeats_no_call_and_no_step(simulator, preset, idempotent):
    tape, ran = Tape(), []

    @tool(idempotent=idempotent)
    async def pay(amount: int, context: ToolContext):
        ran.append((amount, context.idempotency_key, len(tape.entries)))
        return amount

    script = Script(
        *(calling("pay", "call_0", f"Step {n} is next.", amount=n) for n in (0, 1)), "All paid now."
    )
    async with client(simulator(reply=script, reasoning_tokens=2, tokens_per_second=150), preset) as llm:
        source = Agent(llm, [pay]).source("Pay")
        whole = await run(source, journal=tape)
        first_run, unknown = list(ran), 0
        for writes in range(1, len(tape.entries) + 1):
            left = Tape(tape.entries[:writes])
            stored = StreamState(chunk for entry in left.entries for chunk in entry.chunks)
            begun = [amount for amount, _, written in first_run if written <= writes]
            ended = [call.args["amount"] for call in stored.tool_calls if call.status == "success"]
            ran.clear()
            script.requests.clear()
            stream = await run(source, journal=left)

            assert (stream.result().text, stream.reasoning) == (whole.text, whole.reasoning)
            assert [call.args["amount"] for call in stream.tool_calls] == [0, 1]
            assert [each[0] for each in ran] == [
                n for n in (0, 1) if n not in (ended if idempotent else begun)
            ]
            assert {each[:2] for each in ran} <= {each[:2] for each in first_run}
            assert all(step >= len(begun) for step in script.steps)
            lost = [] if idempotent else [n for n in begun if n not in ended]
            row = output_row("id", stream.status, stream.attempts, stream.state)
            assert [call["args"]["amount"] for call in row.get("unknown_outcomes", [])] == lost
            assert all("Outcome unknown" in script.results[n] for n in lost)
            unknown += len(lost)
    assert first_run[0][1] != first_run[1][1]
    assert idempotent or unknown >= 2


@pytest.mark.anyio
async def test_a_run_of_version_1_whose_ids_repeat_carries_on_and_pays_nothing_twice(simulator, monkeypatch):
    tape, ran, step_of = Tape(), [], Step.of

    async def pay(amount: int):
        ran.append((amount, len(tape.entries)))

    script = Script(*(calling("pay", "call_0", amount=n) for n in (1, 2, 3)), "Done.")
    async with client(simulator(reply=script)) as llm:
        source = Agent(llm, [pay]).source("Pay")
        with monkeypatch.context() as old:
            old.setattr("streamkit_engine.agents.run._VERSION", 1)
            old.setattr(Step, "of", lambda *args: msgspec.structs.replace(step_of(*args), version=1))
            await run(source, journal=tape)
        first_run = list(ran)
        for writes in range(1, len(tape.entries)):
            ran.clear()
            stream = await run(source, journal=Tape(tape.entries[:writes]))
            begun = [amount for amount, written in first_run if written <= writes]
            assert (stream.text, begun + [amount for amount, _ in ran]) == ("Done.", [1, 2, 3])
            assert stream.memo["agent"].version == 2


@pytest.mark.anyio
async def test_a_step_cut_by_a_crash_is_continued(simulator):
    script, tape = Script(calling("one", text="Looking."), None), Tape()
    sim = simulator(reply=script, tokens=60, faults=[None, "silent_stall"])
    async with client(sim, "llamacpp") as llm:
        source = Agent(llm, [tool(lambda: 1, name="one")]).source("Go")
        async with open_stream(source, journal=tape) as stream:
            await until(lambda: len(stream.text) > 60)
        stream = await run(source, journal=tape)
    assert stream.result().text == f"Looking.\n\n{sim.answer('Go')}"
    assert len(script.requests[-1].prefix) > 40


@dataclass
class Receipt:
    total: int


@pytest.mark.anyio
async def test_an_approval_and_a_typed_output_survive_restarts(simulator, tmp_path):
    paid = []
    pay = tool(lambda amount: paid.append(amount) or 10**30, name="pay", approval=True)
    script = Script(calling("pay", amount=5), '{"total": 5}')
    async with client(simulator(reply=script)) as llm:
        source = Agent(llm, [pay], output_type=Receipt).source("Pay")
        with anyio.CancelScope() as process:
            async with (
                SQLiteJournal(tmp_path / "j") as journal,
                open_stream(source, journal=journal) as stream,
            ):
                await until(lambda: stream.approvals)
                asked = stream.approvals
                process.cancel()
                await anyio.sleep_forever()
        async with SQLiteJournal(tmp_path / "j") as journal:
            async with open_stream(source, journal=journal) as stream:
                await until(lambda: stream.approvals)
                assert (stream.approvals, paid) == (asked, [])
                stream.approve(asked[0])
                await stream.wait()
            assert stream.state.attachments == asked
            assert (await run(source, journal=journal)).result().output == Receipt(5)
    assert (paid, script.steps) == ([5], [0, 1])


@pytest.mark.anyio
async def test_a_run_that_gave_no_valid_output_asks_again_when_it_is_run_again(simulator):
    replies, tape = iter(["no", '{"total": 1}']), Tape()
    async with client(simulator(reply=lambda request: next(replies))) as llm:
        source = Agent(llm, output_type=Receipt, output_retries=0).source("Total?")
        assert (await run(source, journal=tape)).status == "error"
        assert (await run(source, journal=tape)).result().output == Receipt(1)


@pytest.mark.anyio
async def test_the_memo_grows_in_step_with_the_run(simulator):
    async def size(steps):
        tape = Tape()
        async with client(simulator(reply=lambda request: calling("one", text="word " * 200))) as llm:
            await run(Agent(llm, [tool(lambda: 1, name="one")], max_steps=steps).source("Go"), journal=tape)
        return len(msgspec.json.encode([entry.memo for entry in tape.entries]))

    assert await size(8) < 2.3 * await size(4)


def test_no_side_effect_happens_twice_under_kills_and_dropped_connections():
    found = kill_experiment(count=80, kills=3)
    assert found.kills and found.dropped > 0.15 and found.payments
    assert (found.twice, found.cut, found.unaccounted, found.wrong_answers) == (0, 0, 0, 0)
