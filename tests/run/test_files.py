"""Parquet, gzip, attachments and other people's formats, through the command."""

import base64
import csv
import datetime
import decimal
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from streamkit_engine.testing import Reply, ToolCall

PNG, PDF = b"\x89PNG\r\n\x1a\n" + b"pixels" * 20, b"%PDF-1.7 pages"


@pytest.fixture
def parquet():
    return pytest.importorskip("pyarrow.parquet")


def test_parquet_keeps_every_column_and_its_type(here, parquet):
    import pyarrow as pa

    columns = {
        "id": pa.array([7, 8], pa.int16()),
        "text": pa.array(["a", "b"]).dictionary_encode(),
        "when": pa.array([datetime.datetime(2027, 1, 4, 12), None], pa.timestamp("ms", "Europe/Oslo")),
        "price": [decimal.Decimal("1.50"), None],
        "nested": [{"tags": ["x"], "n": 1}, {"tags": [], "n": None}],
        "blob": [b"\0\xff", b""],
    }
    parquet.write_table(pa.table(columns), "in.parquet")
    here.serve(reply=lambda request: json.dumps({"seen": request.prompt, "n": 1}))
    schema = json.dumps({"properties": {"seen": {"type": "string"}, "n": {"type": "integer"}}})
    job = ["--template", "{text} {nested.n} {price}", "--schema", schema]
    assert here.run(*job, input="in.parquet", output="out.parquet").code == 0
    given, written = parquet.read_table("in.parquet"), parquet.read_table("out.parquet")
    assert written.select(range(6)).rename_columns(given.column_names).equals(given)
    assert written["output.seen"].to_pylist() == ["a 1 1.50", "b  "]
    assert (written["output.n"].type, written["cost"].type) == (pa.int64(), pa.float64())
    for name in ("out.csv", "out.jsonl"):
        assert here.run(*job, "--store", "out.parquet.journal", input="in.parquet", output=name).code == 0
        assert '"2027-01-04T13:00:00+01:00"' in Path(name).read_text()


def test_a_column_that_no_type_holds_becomes_text_in_parquet(here, parquet, monkeypatch):
    monkeypatch.setattr("streamkit_engine.batch.manifest._PAGE_ITEMS", 1)
    here.serve()
    pairs = {
        "mixed": (1, "b"),
        "wider": (1, 2.5),
        "huge": (2**60 + 1, 0.5),
        "late": (None, [1]),
        "bare": ({}, {}),
    }
    here.write([{"prompt": "p", **{name: pair[at] for name, pair in pairs.items()}} for at in (0, 1)])
    assert here.run(output="out.parquet").code == 0
    assert parquet.read_table("out.parquet", columns=list(pairs)).to_pydict() == {
        "mixed": ["1", "b"],
        "wider": [1.0, 2.5],
        "huge": [str(2**60 + 1), "0.5"],
        "late": [None, [1]],
        "bare": ["{}", "{}"],
    }


def test_the_nulls_with_which_parquet_pads_messages_are_not_sent(here, parquet):
    import pyarrow as pa

    messages = [{"role": "system", "content": "Be brief", "name": "x"}, {"role": "user", "content": "Hi"}]
    parquet.write_table(pa.table({"messages": [messages]}), "in.bin")
    sim = here.serve()
    assert (here.run(input="in.bin").code, sim.requests[0].body["messages"]) == (0, messages)


def test_gzip_in_and_out(here):
    sim = here.serve()
    Path("in.csv.gz").write_bytes(gzip.compress(b"id;prompt\na;one\n"))
    assert here.run(input="in.csv.gz", output="out.csv.gz").code == 0
    with gzip.open("out.csv.gz", "rt") as file:
        assert [(row["id"], row["text"]) for row in csv.DictReader(file)] == [("a", sim.answer("one"))]


@pytest.mark.parametrize(
    ("input", "content", "output", "message"),
    [
        ("in.xlsx", b"PK\3\4", "out.csv", "is an Excel workbook"),
        ("in.csv", b"PK\3\4", "out.csv", "is a ZIP archive or an Excel workbook"),
        ("in.jsonl.zst", b"one", "out.csv", "is a Zstandard file"),
        ("in.txt.gz", gzip.compress(b"one\n" * 99)[:-9], "out.csv", "damaged or cut short"),
        ("in.parquet", b"one\n", "out.csv", "Parquet"),
        ("in.txt", b"one\n", "out.XLSX", "would be an Excel workbook"),
        ("in.txt", b"one\n", "out.jsonl.bz2", "would be a bzip2 file"),
    ],
)
def test_a_format_that_is_not_handled_is_refused_by_name(here, input, content, output, message):
    Path(input).write_bytes(content)
    ended = here.run(input=input, output=output)
    assert (ended.code, message in ended.err, os.listdir()) == (2, True, [input])


def test_a_missing_library_is_named(here, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    here.write(["one"])
    assert "needs pyarrow: pip install 'streamkit-engine[frames]'" in here.run(output="out.parquet").err


def test_a_plain_job_imports_no_optional_library(here):
    check = (
        "import sys, streamkit_engine as s; assert s.SyncClient('sim:fast').map(['a']).totals.done;"
        "print({'pyarrow', 'narwhals', 'pandas', 'genai_prices', 'IPython'} & sys.modules.keys())"
    )
    ran = subprocess.run(
        [sys.executable, "-W", "error", "-c", check], capture_output=True, text=True, timeout=60
    )
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "set()\n", "")  # and exiting closed the client


def test_openai_batch_results_are_read_by_the_sdks_own_types(here):
    openai = pytest.importorskip("openai")
    from openai.types.responses import Response

    def line(id, url, **body):
        return {"custom_id": id, "method": "POST", "url": f"/v1/{url}", "body": body}

    here.serve(
        reply=lambda r: Reply(tool_calls=[ToolCall("f", {"x": 1})]) if r.prompt == "call" else "Hello",
        faults=lambda request: 400 if request.prompt == "bad" else None,
    )
    chats = [
        line(id, "chat/completions", messages=[{"role": "user", "content": id}])
        for id in ("a", "call", "bad")
    ]
    here.write([*chats, line("r", "responses", input="Hi")])
    here.run("--output-format", "openai-batch", "--samples", "2")
    results = {result["custom_id"]: result for result in here.read()}
    assert list(results)[:3] == ["a", "a/sample-2", "call"]
    said, called = (
        openai.types.chat.ChatCompletion.model_validate(results[id]["response"]["body"]).choices[0].message
        for id in ("a", "call")
    )
    assert (said.content, json.loads(called.tool_calls[0].function.arguments)) == ("Hello", {"x": 1})
    assert (results["bad"]["response"], results["bad"]["error"]["code"]) == (None, "ProviderError")
    assert Response.model_validate(results["r"]["response"]["body"]).output_text == "Hello"


def test_files_are_sent_and_their_content_is_part_of_the_request(here):
    sim = here.serve()
    os.mkdir("data")
    Path("data/a.png").write_bytes(PNG)
    Path("data/b").write_bytes(PDF)
    url = "http://127.0.0.1:9/c.jpg"
    here.write([{"file": "a.png"}, {"file": ["b", url]}], "data/in.jsonl")
    job = (
        {"input": "data/in.jsonl"},
        ["--attach", "file", "--template", "Describe this", "--concurrency", "1"],
    )
    assert here.run(*job[1], **job[0]).code == 0
    [image, text], [document, linked, _] = (
        request.body["messages"][0]["content"] for request in sim.requests
    )
    assert image["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert document["file"]["file_data"] == f"data:application/pdf;base64,{base64.b64encode(PDF).decode()}"
    assert (text["text"], linked["image_url"]["url"]) == ("Describe this", url)
    assert base64.b64encode(PNG) not in Path("out.jsonl.journal").read_bytes()

    os.rename("data/b", "data/moved")
    Path("data/a.png").write_bytes(PNG + b"more")
    here.write([{"file": "a.png"}, {"file": ["moved", url]}], "data/in.jsonl")
    assert (here.run(*job[1], **job[0]).code, len(sim.requests)) == (0, 3)


def test_a_file_that_changes_during_the_job_is_not_sent_under_its_old_identity(here):
    sim = here.serve(reply=lambda request: Path("9.png").write_bytes(PNG + b"new") and "seen")
    for number in range(10):
        Path(f"{number}.png").write_bytes(PNG)
    here.write([{"prompt": "Describe", "file": f"{number}.png"} for number in range(10)])
    assert (here.run("--attach", "file", "--concurrency", "1").code, len(sim.requests)) == (1, 9)
    assert "has changed since the job began" in here.read()[9]["error"]["message"]


def test_a_template_from_a_file_and_columns_with_ordinary_names(here):
    sim = here.serve()
    Path("template.txt").write_text("Cook\n{dish}\n")
    record = {"dish": "rice", "instructions": "Boil it", "temperature": 1.5}
    here.write([record])
    job = ["--template-file", "template.txt", "--system", "Be brief", "--param", "temperature=0"]
    ended = here.run(*job)
    assert (ended.code, sim.requests) == (2, [])
    assert all(part in ended.err for part in ("--send instructions", "--carry temperature"))
    for option, system, temperature in [("--carry", "Be brief", 0), ("--send", "Boil it", 1.5)]:
        assert here.run(*job, option, "instructions", option, "temperature").code == 0
        body = sim.requests[-1].body
        assert ([each["content"] for each in body["messages"]], body["temperature"]) == (
            [system, "Cook\nrice"],
            temperature,
        )
        assert record.items() <= here.read()[0].items()


def test_unusable_rows_can_be_marked_as_failed_while_the_rest_run(here):
    here.serve()
    lines = ['{"id": "a", "prompt": "one"}', "{oops", '{"id": "c", "prompt": "", "note": 1}']
    lines += [
        '{"id": "a", "prompt": "again"}',
        '{"prompt": "x", "params": {"messages": 1, "input": 2}}',
        '"last"',
    ]
    Path("in.jsonl").write_text("\n".join(lines))
    assert "--keep-going" in here.run().err
    ended = here.run("--keep-going")
    assert (ended.code, "2 done, 4 failed" in ended.err, here.asked()) == (1, True, ["last", "one"])
    assert [row["id"] for row in here.read()] == ["a", 2, "c", "a", 5, 6]
    assert (here.read()[2]["error"]["message"], here.read()[2]["note"]) == ("line 3: the prompt is empty", 1)
    assert [failure["id"] for failure in here.status()["failures"]] == [2, "c", "a", 5]
    assert len(here.run("--keep-going", output=None).rows) == 6
