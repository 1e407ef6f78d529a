import asyncio
import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import anyio
import msgspec
import pydantic
import pytest

from streamkit_engine import (
    Citation,
    ConfigError,
    Diff,
    ToolCall,
    ToolContext,
    ToolProgress,
    ToolRunner,
    tool,
)
from tests.agents.support import until


@dataclass
class Point:
    x: int
    y: int = 0


class Box(TypedDict):
    corner: Point


class Street(pydantic.BaseModel):
    number: int = pydantic.Field(gt=0)


class Address(pydantic.BaseModel):
    street: Street
    since: date


async def outcome(function, args, **options):
    async with ToolRunner([function], **options) as runner:
        (result,) = await runner.run([ToolCall("1", runner.schemas[0]["function"]["name"], args)])
    return result


@pytest.mark.parametrize(
    "doc",
    [
        "Look up.\n\nArgs:\n    city (str): Where,\n        in English.\n    days: How long.\n\nMore.",
        "Look up.\n\n:param str city: Where,\n    in English.\n:param days: How long.\nMore.",
        "Look up.\n\nParameters\n----------\ncity : str\n    Where,\n    in English.\n"
        "days\n    How long.\n\nMore.",
    ],
)
def test_the_schema_comes_from_hints_and_the_docstring(doc):
    def weather(context: ToolContext, city: str, days: int = 3, unit: Literal["C"] | None = None): ...

    weather.__doc__ = doc
    declared = tool(weather).schema["function"]
    assert (declared["name"], declared["description"]) == ("weather", "Look up.\n\nMore.")
    parameters = declared["parameters"]
    assert parameters["required"] == ["city"]
    assert list(parameters["properties"]) == ["city", "days", "unit"]
    assert parameters["properties"]["city"] == {"type": "string", "description": "Where, in English."}
    assert parameters["properties"]["days"] == {"type": "integer", "description": "How long.", "default": 3}


@pytest.mark.parametrize(
    "doc",
    [
        "Move.\n\nArgs:\n    x: One.\n\n        Two.\n    y: One. Two.\n    z: Last.\n\nReturns: none.",
        "Move.\n\n:param x: One.\n\n    Two.\n:param y: One. Two.\n:param z: Last.\nReturns:\n    Nothing.",
        "Move.\n\nParameters\n----------\nx, y : int\n    One.\n\n    Two.\nw : int\nz\n    Last.\n\n"
        "Returns\n-------\nNothing.",
    ],
)
def test_no_parameter_of_a_docstring_is_lost(doc):
    def move(x: int, y: int, z: int, w: int): ...

    move.__doc__ = doc
    declared = tool(move).schema["function"]
    described = [each.get("description") for each in declared["parameters"]["properties"].values()]
    assert described == ["One. Two.", "One. Two.", "Last.", None]
    assert declared["description"] == "Move.\n\n" + doc[doc.index("Returns") :]


@pytest.mark.anyio
async def test_arguments_become_the_users_own_types():
    got = []

    def ship(box: Box, to: list[Address], via: Address | None, label: Path, note=("default",)):
        got.extend([box, to, via, label, note])

    assert set(tool(ship).schema["function"]["parameters"]["$defs"]) == {"Box", "Point", "Street"}
    address = {"street": {"number": 4}, "since": "2020-01-02"}
    args = {"box": {"corner": {"x": 1}}, "to": [address], "via": None, "label": "a/b"}
    assert (await outcome(ship, args)).error is None
    assert got == [{"corner": Point(1)}, [Address(**address)], None, Path("a/b"), ("default",)]
    refused = await outcome(ship, args | {"via": address | {"street": {"number": 0}}})
    assert "greater than 0" in refused.error
    assert len(got) == 5


def _generator():
    yield 1


def _positional(x, /): ...
def _anything(**arguments): ...
def _opaque(x: threading.Thread): ...
def _unenforced(x: Annotated[int, pydantic.Field(gt=0)]): ...


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([lambda: 1], "cannot name a tool"),
        (["text"], "must be a function"),
        ([_generator], "must return its result"),
        ([_positional], "by name"),
        ([_anything], "takes ..kwargs.*parameters="),
        ([_opaque], "Thread is no JSON type"),
        ([_unenforced], "would not be enforced"),
        ([tool(lambda: 1, name="a"), tool(lambda: 2, name="a")], "two tools are named a"),
        ([tool(lambda: 1, name="a", approval=True)], "needs approve="),
        ([functools.partial(tool(lambda: 1, name="a", approval=True))], "is a tool already"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_at_once(tools, cause):
    with pytest.raises(ConfigError, match=cause):
        ToolRunner(tools)


def test_a_decorator_around_a_tool_cannot_drop_its_approval():
    marked = tool(lambda: 1, name="wipe", approval=True)

    @functools.wraps(marked)
    def logged():
        return marked()

    with pytest.raises(ConfigError, match="is a tool already"):
        ToolRunner([logged])


@pytest.mark.anyio
async def test_methods_partials_and_decorated_coroutines_are_tools():
    class Counter:
        step = 2

        @tool(idempotent=True)
        def add(self, n: int):
            return n + self.step

    async def scoped(user: str, n: int):
        return f"{user}{n}"

    decorated = functools.wraps(scoped)(lambda **args: scoped(**args))
    bound = functools.partial(scoped, user="me")
    assert (await outcome(Counter().add, {"n": 1})).result == Counter().add(1) == 3
    assert (await outcome(decorated, {"user": "a", "n": 1})).result == "a1"
    assert (await outcome(bound, {"n": 1})).result == "me1"
    assert "unknown field `user`" in (await outcome(bound, {"n": 1, "user": "root"})).error


SEARCH = {
    "type": "object",
    "properties": {"query": {"type": "string", "minLength": 2}, "page-size": {"$ref": "#/$defs/size"}},
    "$defs": {"size": {"type": "integer", "maximum": 50}},
}


@pytest.mark.anyio
async def test_a_given_schema_is_sent_whole_and_checked():
    def search(context: ToolContext, query, *, user, **more):
        return [user, query, more, context.call_id]

    mine = tool(functools.partial(search, user="me"), parameters=SEARCH)
    assert mine.schema["function"]["parameters"] == SEARCH
    assert (await outcome(mine, {"query": "ab", "page-size": 5})).result == [
        "me",
        "ab",
        {"page-size": 5},
        "1",
    ]
    refused = {
        "greater than the maximum of 50 - at `$.page-size`": {"query": "ab", "page-size": 51},
        "'query' is required": {},
        'not of type "object"': ["ab"],
        "no parameter 'user'": {"query": "ab", "user": "root"},
        "no parameter 'context'": {"query": "ab", "context": {"data": "root"}},
    }
    for cause, args in refused.items():
        assert cause in (await outcome(mine, args)).error


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"query": "string"}, '"type": "object"'),
        ({"type": "object", "required": "query"}, "not a usable JSON Schema"),
        (SEARCH, "'page-size', which the function does not take"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(schema, cause):
    with pytest.raises(ConfigError, match=cause):
        tool(lambda query: query, name="search", parameters=schema)


class Quit(BaseException):
    pass


@pytest.mark.anyio
@pytest.mark.parametrize("error", [Quit(), GeneratorExit(), BaseExceptionGroup("two", [Quit(), OSError()])])
async def test_whatever_an_async_tool_raises_fails_only_its_call(error):
    async def act(fail: bool):
        await anyio.sleep(0)
        if fail:
            raise error
        return "fine"

    async with ToolRunner([act]) as runner:
        bad, good = await runner.run([ToolCall(str(fail), "act", {"fail": fail}) for fail in (True, False)])
    assert (bad.error.partition(":")[0], good.result) == (type(error).__name__, "fine")


def test_a_tools_own_keyboard_interrupt_is_told_from_the_users():
    async def raising():
        raise KeyboardInterrupt

    async def interrupted():
        signal.raise_signal(signal.SIGINT)

    def handler(number, frame):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, handler)
    try:
        assert anyio.run(outcome, raising, {}, backend="trio").error == "KeyboardInterrupt"
        with pytest.raises(KeyboardInterrupt):
            anyio.run(outcome, interrupted, {}, backend="trio")
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.anyio
async def test_every_failure_is_an_error_result():
    def divide(a: int, b: Annotated[int, msgspec.Meta(ge=0)]):
        return a / b

    async def leave():
        raise SystemExit(3)

    calls = {
        "no tool 'nope'": ToolCall("1", "nope", {}),
        "not valid JSON": ToolCall("2", "divide", None, raw_args='{"a":1'),
        "Expected `int` >= 0": ToolCall("3", "divide", {"a": 1, "b": -1}),
        "missing required field `b`": ToolCall("4", "divide", {"a": 1}),
        "Expected `object`": ToolCall("5", "divide", [1, 2]),
        "ZeroDivisionError": ToolCall("6", "divide", {"a": 1, "b": 0}),
        "SystemExit: 3": ToolCall("7", "leave", {}),
    }
    async with ToolRunner([divide, leave]) as runner:
        results = await runner.run([*calls.values(), ToolCall("8", "divide", {"a": 1, "b": 1}, server=True)])
    for cause, result in zip(calls, results, strict=True):
        assert cause in result.error
    assert [call.status for call in runner.history] == ["error"] * len(calls)


def test_a_cancelled_future_ends_only_its_own_call():
    async def stray():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    assert "cancelled from within" in asyncio.run(outcome(stray, {})).error


@pytest.mark.anyio
async def test_results_are_made_json_safe():
    def odd():
        return {1: ({date(2020, 1, 2)}, Point(1), Street(number=2)), "x": [float("nan"), "\ud800", Path("p")]}

    def circular():
        (loop := []).append(loop)
        return loop

    safe = {"1": [["2020-01-02"], {"x": 1, "y": 0}, {"number": 2}], "x": ["NaN", "\ufffd", "p"]}
    assert (await outcome(odd, {})).result == safe
    assert (await outcome(circular, {})).error.startswith("The tool ran, but")


@pytest.mark.anyio
async def test_calls_run_together_under_the_cap():
    release = anyio.Event()

    async def hold():
        await release.wait()

    async with ToolRunner([hold], concurrency=2) as runner, anyio.create_task_group() as group:
        group.start_soon(runner.run, [ToolCall(str(id), "hold", {}) for id in range(5)])
        await anyio.wait_all_tasks_blocked()
        assert sorted(call.status for call in runner.history) == ["executing"] * 2 + ["pending"] * 3
        release.set()
    assert all(call.status == "success" and call.elapsed >= 0 for call in runner.history)


@pytest.mark.anyio
async def test_a_call_runs_once_in_its_step_and_is_new_in_a_later_one():
    ran = []

    def pay(amount: int):
        ran.append(amount)
        return len(ran)

    def call(amount):
        return ToolCall("call_0", "pay", {"amount": amount})

    first = call(1)
    steps = [[first, call(1)], [first], [call(2)], [first], [call(1)]]
    async with ToolRunner([pay], history=2) as runner:
        results = [[each.result for each in await runner.run(step)] for step in steps]
    assert (results, ran) == ([[1, 1], [1], [2], [3], [4]], [1, 2, 1, 1])
    assert [call.result for call in runner.history] == [3, 4]


@pytest.mark.anyio
async def test_a_thread_that_times_out_is_unknown_is_told_so_and_is_waited_for():
    answered, ended = threading.Event(), []

    def slow(context: ToolContext):
        answered.wait(20)
        context.progress("too late")
        ended.append(context.cancelled)

    async with ToolRunner([slow], timeout=0.02) as runner:
        await runner.run([ToolCall("1", "slow", {})])
        assert not ended
        answered.set()
    assert ended == [True]
    assert runner.history[0].outcome_unknown
    assert runner.history[0].status == "error"


@pytest.mark.anyio
async def test_a_cancelled_call_is_not_run_again():
    began = []

    async def hang():
        began.append(1)
        await anyio.sleep_forever()

    call = ToolCall("1", "hang", {})
    async with ToolRunner([hang]) as runner:
        async with anyio.create_task_group() as group:
            group.start_soon(runner.run, [call])
            await until(lambda: began)
            group.cancel_scope.cancel()
        assert runner.history[0].outcome_unknown
        assert (await runner.run([call]))[0].error.startswith("Outcome unknown")
    assert began == [1]


@pytest.mark.anyio
async def test_a_tool_streams_from_its_thread():
    seen, sent = [], [Diff("f", "a", "b"), Citation([{"url": "u"}])]

    def edit(context: ToolContext):
        context.progress("half")
        for chunk in sent:
            context.emit(chunk)

    result = await outcome(edit, {}, on_chunk=seen.append)
    assert seen == [ToolProgress("1"), ToolProgress("1", "half"), *sent, result]


@pytest.mark.anyio
async def test_a_bug_in_on_chunk_leaves_the_block():
    with pytest.raises(ZeroDivisionError):
        await outcome(
            tool(lambda: 1, name="one"), {}, on_chunk=lambda chunk: 1 / 0 if chunk == ToolProgress("1") else 0
        )


@pytest.mark.anyio
async def test_the_runner_asks_for_approval():
    async def approve(approval):
        return approval.title == 'pay({"amount":1})'

    pay = tool(lambda amount: amount, name="pay", approval=True)
    assert (await outcome(pay, {"amount": 1}, approve=approve)).result == 1
    assert "denied" in (await outcome(pay, {"amount": 2}, approve=approve)).error


@pytest.mark.anyio
async def test_a_sync_tool_streams_from_threads_of_its_own():
    seen, contexts = [], []

    def upload(context: ToolContext):
        contexts.append(context)
        with ThreadPoolExecutor() as pool:
            pool.submit(context.progress, "half").result()

    result = await outcome(upload, {}, on_chunk=seen.append)
    contexts[0].progress("too late")
    assert result.error is None
    assert seen == [ToolProgress("1"), ToolProgress("1", "half"), result]
