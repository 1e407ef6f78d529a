"""`run_batch` and `SyncClient`."""

import _thread
import dataclasses
import gc
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

from streamkit_engine import Client, ConfigError, Done, SyncClient, run_batch
from streamkit_engine.errors import Aborted, AuthFailed, InvalidOutput
from tests.scripts import shown

PROMPTS = [f"prompt {number}" for number in range(6)]


@dataclasses.dataclass
class Label:
    label: str
    score: int

    def __post_init__(self):
        if self.score < 0:
            raise ValueError("a score is never negative")


def labelled(request):
    first = request.messages[0].text
    return json.dumps({"label": first, "score": -1 if first == "bad" else len(first)})


def connect(here, **options):
    return SyncClient("openai:any", base_url=here.sim.url, **options)


def journals():
    return list(Path(tempfile.gettempdir()).glob("*/*.journal"))


@pytest.mark.anyio
async def test_run_batch_and_the_command_carry_on_each_others_journals(here):
    here.serve()
    here.write(records := [{"note": prompt} for prompt in PROMPTS])
    job = {"template": "Say {note}", "store": "job", "max_tokens": 50}
    flags = ["--template", "Say {note}", "--store", "job", "--max-tokens", "50"]
    async with Client("openai:any", base_url=here.sim.url) as llm:
        await run_batch(llm, iter(records), limit=2, **job)
        assert await anyio.to_thread.run_sync(lambda: here.start(*flags, "--limit", "4").wait()) == 0
        assert (await run_batch(llm, records, dry_run=True, **job)).left == 2
        seen = []
        batch = await run_batch(llm, Path("in.jsonl"), output="out.jsonl", on_progress=seen.append, **job)
    assert (list(batch), batch[-1], batch[1:3]) == (here.read(), here.read()[-1], here.read()[1:3])
    assert (len(here.asked()), seen[-1].counts["done"], seen[-1].finished_before) == (6, 6, 4)


@pytest.mark.anyio
async def test_a_cancelled_batch_with_no_store_is_carried_on_by_the_same_call(here):
    here.serve(faults=lambda r: "stall" if (r.prompt, r.attempt) == ("prompt 3", 1) else None)
    async with Client("openai:any", base_url=here.sim.url) as llm:
        with anyio.CancelScope() as scope:
            await run_batch(llm, PROMPTS, on_progress=lambda now: now.counts["done"] == 5 and scope.cancel())
        assert len(journals()) == 1
        assert (await run_batch(llm, PROMPTS)).totals.done == 6
        assert (here.asked(), journals()) == (sorted([*PROMPTS, "prompt 3"]), [])
        await run_batch(llm, PROMPTS)
    assert len(here.asked()) == 13


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_frame_keeps_its_order_columns_and_types(here, library):
    pandas, narwhals = pytest.importorskip("pandas"), pytest.importorskip("narwhals")
    frame = pandas.DataFrame(
        {
            "text": ["one", "bad", "three"],
            "kind": pandas.Categorical(["a", "b", "a"]),
            "size": pandas.array([1, None, 3], "Int8"),
            "when": pandas.to_datetime(["2027-01-04", None, "2027-01-06"], utc=True),
            "weight": [0.5, float("nan"), 1],
        },
        index=[9, 9, 2],
    )
    if library != "pandas":
        frame = getattr(
            narwhals.from_native(frame.reset_index(drop=True)), f"to_{library.removeprefix('py')}"
        )()
    here.serve(reply=labelled)
    with connect(here) as llm, pytest.warns(UserWarning, match="2 of 6 rows failed.*never negative"):
        batch = llm.map(frame, template="{text}", output_type=Label, samples=2)
    assert batch.outputs[::2] == [Label("one", 3), None, Label("three", 5)]
    assert [(row["size"], row["when"], row["weight"]) for row in batch.failures] == [(None, None, None)] * 2
    if library == "pandas":
        frame.iloc[0, 0] = "changed since"
    result = batch.to_frame()
    assert type(result) is type(frame)
    given, got = narwhals.from_native(frame), narwhals.from_native(result)
    assert got.columns[:6] == ["input_text", *given.columns[1:], "id"]
    assert got.schema.dtypes()[:5] == given.schema.dtypes()
    assert got["input_text"].to_list() == ["one", "one", "bad", "bad", "three", "three"]
    assert (got["output.score"].dtype, got["output.score"].fill_null(0).to_list()) == (
        narwhals.Int64,
        [3, 3, 0, 0, 5, 5],
    )
    assert library != "pandas" or list(result.index) == [9, 9, 9, 9, 2, 2]


def test_a_hugging_face_data_set_keeps_its_features(here):
    datasets = pytest.importorskip("datasets")
    given = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, 1]})
    given = given.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).select([2, 0])
    sim = here.serve()
    with connect(here) as llm:
        result = llm.map(given, template="{text}").to_frame()
    assert (list(result["text"]), list(result["label"])) == ([sim.answer("c"), sim.answer("a")], [1, 0])
    assert result.features["label"] == given.features["label"]


def test_any_rows_become_any_frame(here):
    pytest.importorskip("polars")
    sim = here.serve()
    with connect(here) as llm:
        frame = llm.map(["one", {"prompt": "two", "n": 2}], compare="openai:other").to_frame("polars")
        assert len(llm.map([]).to_frame()) == 0
    assert frame.select("n", "model", "text").rows() == [
        (n, model, sim.answer(prompt))
        for n, prompt in ((None, "one"), (2, "two"))
        for model in ("openai:any", "openai:other")
    ]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ({"train": []}, {}, "pick one of its keys ('train')"),
        (7, {}, "an iterable, a frame or a path"),
        (
            ["one", None],
            {},
            "row 2: the prompt is empty\nTo mark such rows as failed and run the rest, pass keep_going=True",
        ),
        (
            [{"a": 1, "seed": 2}],
            {"template": "{a}"},
            "Pass send='seed' to send it as a parameter, or carry='seed'",
        ),
        (["one"], {"samples": 0}, "`samples` must be"),
        (["one"], {"temlpate": "x"}, "did you mean template?"),
        (["one"], {"store": False}, "a journal's path"),
        (["one"], {"api_key": "secret"}, "api_key is an option of the Client"),
        (["one"], {"max_steps": 3}, "max_steps is an option of the Agent"),
        (["one"], {"template": str.upper}, "template must be text"),
        (["one"], {"output_format": "csv"}, "no effect without output="),
        (["one"], {"price": {"any": (1, 2)}}, "names 'any', but this job's models are openai:any"),
        (["one"], {"price": 3}, "`price` takes"),
        ([{"prompt": "p", "lock": threading.Lock()}], {}, "cannot be copied"),
    ],
)
def test_bad_input_is_explained_in_pythons_words(here, rows, options, message):
    here.serve()
    with connect(here) as llm, pytest.raises(ConfigError, match=re.escape(message)):
        llm.map(rows, **options)
    assert here.sim.requests == []


def test_a_bad_key_is_raised_and_a_limit_is_only_reported(here):
    here.serve(api_key="right", tokens=20)
    with connect(here) as llm, pytest.raises(AuthFailed):
        llm.map(PROMPTS)
    with (
        connect(here, api_key="right") as llm,
        pytest.warns(UserWarning, match="stopped with 4 rows not done"),
    ):
        assert llm.map(PROMPTS[::-1], price=(0, 1e6), max_cost=50).totals.cost == 40


def test_ask_and_stream(here):
    def look_up(city: str) -> str:
        return llm.ask(city).text  # from a tool's thread

    sim = here.serve(
        tool_steps=1, faults=lambda r: "different_retry" if r.prompt == "cut" and r.attempt == 1 else None
    )
    with connect(here, resume="restart") as llm:
        assert llm.ask("one", tools=[look_up]).tool_calls[0].result == sim.answer("one/0")
        chunks = list(llm.stream("cut"))
        assert (shown(chunks), type(chunks[-1])) == (sim.answer("cut"), Done)
        here.serve(reply=labelled, faults=lambda request: 400 if request.prompt == "no" else None)
        assert llm.ask("one", output_type=Label).output == Label("one", 3)
        with pytest.raises(Exception, match="HTTP 400"):
            list(llm.stream("no"))


def test_many_threads_share_a_client(here):
    sim = here.serve()

    def work(prompt):
        return llm.ask(prompt).text, shown(llm.stream(prompt)), llm.map(["same"])[0]["text"]

    with connect(here) as llm, ThreadPoolExecutor(12) as pool:
        results = list(pool.map(work, PROMPTS * 2))
    assert results == [(sim.answer(prompt), sim.answer(prompt), sim.answer("same")) for prompt in PROMPTS * 2]
    assert (here.asked().count("same"), journals()) == (12, [])


def test_breaking_closing_and_forgetting_leave_nothing_running(here):
    sim = here.serve(faults=lambda request: "stall")
    before = set(threading.enumerate())
    llm = connect(here)
    for _ in llm.stream("one"):
        break
    here.wait_until(lambda: not sim.statistics().streams_open)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(llm.ask, "two"), pool.submit(llm.map, ["three"])]
        here.wait_until(lambda: sim.statistics().streams_open == 2)
        llm.close()
        assert [type(call.exception()) for call in calls] == [Aborted] * 2
    with pytest.raises(RuntimeError, match="closed"):
        llm.ask("four")
    connect(here).__enter__()
    gc.collect()
    here.wait_until(lambda: not sim.statistics().connections_open and set(threading.enumerate()) <= before)


def test_ctrl_c_lets_a_running_tool_store_its_result(here):
    paid = []

    def pay(amount: int) -> str:
        _thread.interrupt_main()
        time.sleep(0.3)
        paid.append(amount)
        return "paid"

    here.serve(tool_steps=1)
    with connect(here) as llm:
        with pytest.raises(KeyboardInterrupt):
            llm.map(["one"], tools=[pay])
        [row] = llm.map(["one"], tools=[pay])
    assert (paid, row["status"], "unknown_outcomes" in row) == ([12500], "done", False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_ctrl_c_in_a_script_on_a_terminal_loses_nothing(here, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    here.serve(faults=lambda r: "stall" if (r.prompt, r.attempt) == ("prompt 3", 1) else None)
    script = (
        f"import streamkit_engine as s; s.SyncClient('openai:any', base_url={here.sim.url!r}).map({PROMPTS})"
    )
    ours, theirs = os.openpty()
    here.processes.append(process := subprocess.Popen([sys.executable, "-c", script], stderr=theirs))
    os.close(theirs)
    with open(ours, "rb", buffering=0) as screen:
        drawn = b""
        while b"5/6" not in drawn:
            drawn += screen.read(4096)
        process.send_signal(signal.SIGINT)
        while b"the same call carries on" not in drawn:
            drawn += screen.read(4096)
        assert process.wait(30) == -signal.SIGINT
    with connect(here) as llm:
        assert llm.map(PROMPTS).totals.done == 6
    assert here.asked() == sorted([*PROMPTS, "prompt 3"])


def test_a_journal_that_is_left_in_the_temporary_folder_holds_no_prompts(here):
    here.serve(faults=lambda request: 400 if request.prompt == "private 2" else None)
    prompts = ["private 1", "private 2"]
    with connect(here) as llm, warnings.catch_warnings(action="error"):
        for _ in range(2):
            with pytest.raises(UserWarning, match="1 of 2 rows failed"):  # so the rows were not handed over
                llm.map(prompts)
    (journal,) = journals()
    assert (here.asked(), b"private" in journal.read_bytes()) == ([*prompts, "private 2"], False)


def test_a_stream_that_asks_for_a_schema_is_checked_as_ask_is(here):
    here.serve(reply=lambda request: "prose")
    with connect(here) as llm, pytest.raises(InvalidOutput):
        list(llm.stream("Hello", response_format={"type": "json_object"}))
