import csv
import json
import os
import random
import sys
import tracemalloc
from pathlib import Path

import pytest

from streamkit_engine.batch.inputs import Rows, json_records, records
from streamkit_engine.errors import ConfigError

RECORDS = [
    {"id": "a", "prompt": 'Say "hé", twice', "max_tokens": 5, "topic": "x"},
    {"id": "b", "prompt": "Two\nlines", "temperature": 0.5, "topic": "y"},
]
EXPECTED = [
    ("a", 'Say "hé", twice', {"max_tokens": 5}, "x"),
    ("b", "Two\nlines", {"temperature": 0.5}, "y"),
]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
TABLE = 'id|prompt|max_tokens|temperature|topic\na|"Say ""hé"", twice"|5||x\nb|"Two\nlines"||0.5|y\n'
CSV = TABLE.replace("|", ",")
SAVED_AS = {
    "lines.jsonl": JSONL,
    "lines.txt": JSONL,
    "lines.json": JSONL,
    "joined.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n\ufeff"),
    "pandas.jsonl": JSONL.replace('"max_tokens": 5', '"max_tokens": 5.0, "temperature": NaN'),
    "array.json": json.dumps(RECORDS),
    "pretty.json": json.dumps(RECORDS, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.csv": CSV,
    "no-extension": CSV,
    "bars.csv": TABLE,
    "tabs.tsv": TABLE.replace("|", "\t"),
    "excel-tabs.txt": TABLE.replace("|", "\t"),
    "european.csv": "sep=;\n" + TABLE.replace("|", ";").replace("0.5", "0,5"),
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "title.csv": "My prompts,,\n\n" + CSV + ",,,,\n\n",
    "typed.csv": TABLE.replace("|", ", ").replace("id, prompt, max_tokens", "ID, Prompt , Max Tokens"),
    "from-r.csv": CSV.replace(",,", ",NA,"),
    "joined.csv": CSV.replace("\nb,", "\n\ufeff" + CSV.split("\n")[0] + "\nb,"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_way_of_saving_gives_the_same_rows(rows_of, name):
    rows = rows_of(SAVED_AS[name], name)
    assert (rows.check().count, len(rows.check().columns)) == (2, 4 + (name == "typed.csv"))
    for _ in range(2):
        assert [(row.id, row.prompt, row.params, row.extra["topic"]) for row in rows] == EXPECTED


@pytest.mark.parametrize(
    ("name", "lines"), [("joined.jsonl", [1, 3]), ("pretty.json", [2, 8]), ("title.csv", [4, 5])]
)
def test_rows_know_their_lines(rows_of, name, lines):
    assert [row.line for row in rows_of(SAVED_AS[name], name)] == lines


@pytest.mark.parametrize(
    "first", ["[INST] Hello", "{name} is a placeholder", "What do these words mean: token, prompt, seed", "7"]
)
def test_text_is_a_prompt_a_line(rows_of, first):
    rows = rows_of(f"{first}\n\n  a\u2028b \n", "in.txt")
    assert [(row.id, row.line, row.prompt) for row in rows] == [(1, 1, first), (2, 3, "a\u2028b")]


def test_a_stated_format_wins(rows_of):
    assert [row.prompt for row in rows_of('{"a": 1}\n', "in.txt", format="text")] == ['{"a": 1}']


def test_in_a_table_of_one_column_a_comma_is_text(rows_of):
    assert [row.prompt for row in rows_of('prompt\nHi, you\n"a, b"\n', "in.csv")] == ["Hi, you", "a, b"]


def test_spaces_around_a_prompt_are_kept_only_inside_quotes(rows_of):
    rows = rows_of('id,prompt\n1, bare \n2," a ""b"": "\n3, "\n  two lines"\n', "in.csv")
    assert [row.prompt for row in rows] == ["bare", ' a "b": ', "\n  two lines"]


def test_a_cell_may_be_longer_than_the_csv_default(rows_of):
    csv.field_size_limit(131072)
    assert len(next(iter(rows_of("id,prompt\n1," + "x" * 200_000, "in.csv"))).prompt) == 200_000


def test_an_array_reads_the_same_wherever_its_blocks_end(rows_of, monkeypatch):
    rng = random.Random(1)
    values = [None, True, False, -1.5e-7, 10**30, "😀\\\n" * 9, {"a": [1, {}]}]
    written = [{"prompt": "p", "value": rng.choice(values)} for _ in range(40)]
    for block in range(1, 60):
        monkeypatch.setattr(json_records, "_BLOCK", block)
        rows = rows_of(json.dumps(written, indent=block % 3 or None), "in.json")
        assert [{"prompt": row.prompt, **row.extra} for row in rows] == written


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "prompt\ncafé".encode("cp1252"), "not UTF-8 text. Save it as UTF-8"),
        ("in.txt", "hello".encode("utf-16"), "not UTF-8"),
        ("in.txt", "hello".encode("utf-16-le"), "line 1: a NUL character"),
        ("in.csv", "", "has no rows"),
        ("in.csv", "id,prompt\n", "has no rows"),
        ("in.json", "[]", "has no rows"),
        ("in.csv", "id,question\n1,Why", "no column is named prompt or messages (found 'id', 'question')"),
        ("in.csv", "text,kind\nHi,prompt\nYo,reply", "(found 'text', 'kind')"),
        ("in.csv", "id,prompt\n1,Hi, you", "line 2: 3 cells under 2 columns"),
        ("in.csv", 'id,prompt\n1,"Hi\n2,there\n', "line 2: bad quoting"),
        ("in.csv", "prompt,a,a\nx,1,2", "2 columns are named 'a'"),
        ("in.csv", "prompt,max_tokens\nx,1.000", "line 2: max_tokens must be a whole number"),
        ("in.json", '[\n"a",\n"b"', "no closing ]"),
        ("in.json", '[\n"a"\n"b"]', "line 3: not valid JSON: expected a comma"),
        ("in.json", '[\n"a",\n{"prompt":\n oops}]', "line 4: not valid JSON"),
        ("in.jsonl", '{"prompt": "\\ud83d"}', "lacks its other half"),
        ("in.json", '["\\ud83d"]', "lacks its other half"),
        ("in.jsonl", '{"prompt": "a", "b": ' + "[" * 200 + "]" * 200 + "}", "nested more than 100"),
        ("in.json", "[" * 100_000, "nested more than 100"),
        ("in.json", '[{"id": ' + "1" * 5000 + "}]", "too many digits"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_refused_with_its_cause(refusal, name, content, message):
    assert message in refusal(content, name)


@pytest.mark.parametrize("name", ["in.txt", "in.json"])
def test_a_row_over_the_size_limit_is_refused(refusal, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(json_records, "MAX_ROW_CHARACTERS", 1000)
    assert "over the limit" in refusal(('["' if name == "in.json" else "") + "x" * 200_000, name)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in (tmp_path / "absent.jsonl", tmp_path):
        with pytest.raises(ConfigError, match=f"cannot read .*{path.name}"):
            Rows(path).check()


def test_a_file_that_changes_after_the_check_is_refused(rows_of, tmp_path):
    rows = rows_of(JSONL)
    rows.check()
    (tmp_path / "in.jsonl").write_text('{"prompt": "other"}')
    with pytest.raises(ConfigError, match="changed while it was in use"):
        next(iter(rows))


@pytest.fixture
def stdin(monkeypatch):
    read_end, write_end = os.pipe()
    with open(read_end) as reader, open(write_end, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        yield writer


@pytest.mark.parametrize("line", [b"%s\n", b'{"prompt": "%s"}\n'])
def test_standard_input_is_read_as_it_comes_and_can_be_read_again(stdin, line):
    rows = Rows("-")
    stdin.write(line % b"one")
    assert rows.check().count is None
    reading = iter(rows)
    assert next(reading).prompt == "one"
    stdin.write(line % b"two")
    assert next(reading).prompt == "two"
    stdin.close()
    assert list(reading) == []
    assert [(row.id, row.prompt) for row in rows] == [(1, "one"), (2, "two")]


@pytest.mark.parametrize("content", [CSV, json.dumps(RECORDS)])
def test_a_table_or_an_array_on_standard_input_is_checked_first(stdin, content):
    stdin.write(content.encode())
    stdin.close()
    rows = Rows("-")
    assert rows.check().count == 2
    assert [row.id for row in rows] == ["a", "b"]


def test_standard_input_stops_at_a_duplicate_id(stdin):
    stdin.write(b'{"id": 2, "prompt": "a"}\n{"prompt": "b"}\n{"id": 2, "prompt": "c"}\n')
    reading = iter(Rows("-"))
    assert [next(reading).id, next(reading).id] == [2, "row-2"]
    with pytest.raises(ConfigError, match="standard input, line 3: the id 2 is already that of line 1"):
        next(reading)


def test_a_limit_does_not_wait_for_more_input(stdin):
    stdin.write(b"one\ntwo\n")
    assert [row.prompt for row in Rows("-", limit=2)] == ["one", "two"]


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_a_file_is_never_held_whole(rows_of, name):
    written = [{"id": number, "prompt": "x" * 2000} for number in range(3000)]
    rows = rows_of(json.dumps(written) if name == "in.json" else written, name)
    tracemalloc.start()
    try:
        assert sum(1 for _ in rows) == 3000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_the_example_file_is_sound():
    assert Rows(Path(__file__).parents[2] / "examples" / "prompts.jsonl").check().count == 20


def test_standard_input_stops_at_the_limit_of_columns(stdin, monkeypatch):
    monkeypatch.setattr("streamkit_engine.batch.inputs.reader.MAX_COLUMNS", 3)
    stdin.write(b'{"prompt": "a", "x": 1}\n{"prompt": "a", "y": 1}\n{"prompt": "a", "z": 1}\n')
    with pytest.raises(ConfigError, match="line 3: over the limit of 3 columns"):
        list(Rows("-", limit=3))


@pytest.mark.parametrize("options", [{"name": "in.json"}, {"name": "in", "format": "json"}])
def test_json_may_break_its_first_line_anywhere(rows_of, options):
    assert [row.prompt for row in rows_of('{ "id": 1\n, "prompt": "a"\n}', **options)] == ["a"]
