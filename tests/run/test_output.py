"""Where the rows go, and in what form."""

import csv
import json
import os
import stat
import sys
from pathlib import Path

import pytest

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


def table(name="out.csv", **options):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **options))


def test_with_no_output_file_rows_are_printed_as_they_finish(here):
    here.serve(reply=lambda r: "word " * (100 if r.prompt == "slow" else 1), tokens_per_second=200)
    here.write(["slow", "quick"])
    ended = here.run(output=None)
    assert (ended.code, [row["id"] for row in ended.rows], os.listdir()) == (0, [2, 1], ["in.jsonl"])


def test_printed_rows_can_be_carried_on_with_a_store(here):
    here.serve()
    here.write(["one", "two"])
    here.run("--store", "kept", "--limit", "1", output=None)
    assert [row["status"] for row in here.run("--store", "kept", output="-").rows] == ["done", "done"]
    assert (here.asked(), here.status("kept")["counts"]["done"]) == (["one", "two"], 2)


def test_a_stopped_job_still_prints_every_row_once(here):
    here.serve(api_key="another")
    here.write([f"prompt {number}" for number in range(50)])
    ended = here.run("--concurrency", "2", output=None)
    assert (ended.code, sorted(row["id"] for row in ended.rows)) == (1, list(range(1, 51)))


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("in.jsonl", ["--overwrite"], "is the input"),
        ("theirs.jsonl", [], "this job did not write it"),
        ("no/folder.jsonl", [], "there is no folder"),
        (".", [], "not a folder"),
        ("same", ["--store", "same"], "both the output and the journal"),
        ("out.jsonl", ["--store", "theirs.jsonl"], "not a streamkit journal"),
    ],
)
def test_a_bad_output_is_refused_before_any_request(here, output, options, message):
    here.serve()
    here.write(["one"])
    here.write(["mine"], "theirs.jsonl")
    ended = here.run(*options, output=output)
    assert (ended.code, message in ended.err, here.asked()) == (2, True, [])
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "in.jsonl": '"one"\n',
        "theirs.jsonl": '"mine"\n',
    }


def test_an_output_that_was_edited_is_replaced_only_if_asked(here):
    here.serve()
    here.write(["one"])
    here.run()
    Path("out.jsonl").write_text("my notes")
    assert "has changed since" in here.run().err
    assert Path("out.jsonl").read_text() == "my notes"
    assert (here.run("--overwrite").code, here.run().code, here.asked()) == (0, 0, ["one"])


def test_a_file_that_appears_during_the_run_is_not_replaced(here):
    here.serve(reply=lambda request: Path("out.jsonl").write_text("my notes") and "answer")
    here.write(["one"])
    assert (here.run().code, Path("out.jsonl").read_text()) == (1, "my notes")
    assert (here.run("--overwrite").code, here.asked()) == (0, ["one"])


@posix
def test_a_link_and_a_mode_are_kept(here):
    here.serve()
    here.write(["one"])
    Path("real").touch(0o640)
    Path("out.jsonl").symlink_to("real")
    here.run()
    assert (Path("out.jsonl").is_symlink(), os.stat("real").st_mode & 0o777) == (True, 0o640)
    assert here.read("real")[0]["status"] == "done"


@posix
def test_standard_output_and_pipes_are_never_replaced(here):
    here.serve()
    here.write(["one", "two"])
    assert [row["id"] for row in here.run(output="/dev/stdout").rows] == [1, 2]
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert here.run(output="pipe").code == 0
        assert [json.loads(line)["id"] for line in reader] == [1, 2]
    assert (stat.S_ISFIFO(os.stat("pipe").st_mode), sorted(os.listdir())) == (True, ["in.jsonl", "pipe"])


def test_columns_that_clash_with_ours_are_kept(here):
    sim = here.serve()
    here.write([{"prompt": "one", "text": "mine", "input_text": "also mine", "status": "draft"}])
    here.run()
    here.run(output="out.csv")
    for [row] in (here.read(), table()):
        assert (row["text"], row["status"], row["input_status"]) == (sim.answer("one"), "done", "draft")
        assert (row["input_text"], row["input_input_text"]) == ("also mine", "mine")


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_a_table_holds_no_formula(here, name, delimiter):
    active = ["=1+1", "+A1", "-2+3", "-E1", "@SUM(A1)", "\t=1", " =1", "\r=1"]
    harmless = ["-5", "+1.5", "-1e-05", "-.5", 'a,"b"\n;=c', "é"]
    here.serve(reply=lambda request: (active + harmless)[int(request.prompt)])
    here.write([{"prompt": str(number), "=key": "=value"} for number in range(len(active + harmless))])
    here.run(output=name)
    rows = table(name, delimiter=delimiter)
    assert [row["text"] for row in rows] == [f"'{text}" for text in active] + harmless
    assert (rows[0]["'=key"], rows[0]["status"], rows[0]["error"]) == ("'=value", "done", "")
    assert int(rows[0]["output_tokens"]) > 0


def test_a_row_is_one_line_whatever_its_text(here):
    here.serve(reply=lambda request: "a\u2028b\x85c\nd")
    here.write(["one"])
    here.run()
    assert [row["text"] for row in here.read()] == ["a\u2028b\x85c\nd"]


def test_a_complete_output_is_left_alone_until_something_that_it_shows_changes(here):
    here.serve()
    here.write([{"prompt": "one", "max_tokens": 2, "note": "a"}])
    here.run()
    written = os.stat("out.jsonl")
    assert "1 cut by the token limit), 0 failed\nout.jsonl already holds the 1 row" in here.run().err
    assert os.stat("out.jsonl").st_mtime_ns == written.st_mtime_ns
    os.remove("out.jsonl")
    assert (here.run().code, here.read()[0]["note"]) == (0, "a")
    here.write([{"prompt": "one", "max_tokens": 2, "note": "b"}])
    assert (here.run().code, here.read()[0]["note"]) == (0, "b")
    assert (here.run("--output-format", "csv").code, table("out.jsonl")[0]["note"]) == (0, "b")
    assert here.asked() == ["one"]


def test_a_call_whose_outcome_is_unknown_is_listed_in_either_format(here, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    Path("stuck_tools.py").write_text(
        "import anyio, streamkit_engine\n"
        "@streamkit_engine.tool(timeout=0.01)\n"
        "async def pay(amount: int): await anyio.sleep_forever()\n"
    )
    here.serve(tool_steps=1)
    here.write([{"prompt": "Pay", "unknown_outcomes": "mine"}])
    for name in ("out.csv", "out.jsonl"):
        assert here.run("--tools", "stuck_tools:pay", output=name).code == 0
    (cells,), row = table(), json.loads(Path("out.jsonl").read_text())
    assert cells["input_unknown_outcomes"] == row["input_unknown_outcomes"] == "mine"
    assert json.loads(cells["unknown_outcomes"])[0]["name"] == row["unknown_outcomes"][0]["name"] == "pay"
