"""Frames that are not just a table of text."""

import json

import pytest

from streamkit_engine import ConfigError, SyncClient

pandas = pytest.importorskip("pandas")


@pytest.fixture
def llm(here):
    with SyncClient("openai:any", base_url=here.serve().url) as llm:
        yield llm


def test_an_index_that_has_a_name_is_a_column(here, llm):
    frame = pandas.DataFrame({"id": ["k1", "k2"], "city": ["Oslo", "Rome"], "n": [1, 2]})
    batch = llm.map(frame.set_index(["id", "city"]), template="{city} {n}", output="out.jsonl")
    assert here.asked() == ["Oslo 1", "Rome 2"]
    assert [(row["id"], row["city"]) for row in here.read()] == [("k1", "Oslo"), ("k2", "Rome")]
    assert batch.to_frame().reset_index()[list(frame)].equals(frame)


@pytest.mark.parametrize("template", [None, "{prompt}", "{note}"])
def test_the_answers_to_a_series_line_up_with_its_frame(here, llm, template):
    frame = pandas.DataFrame({"note": ["a", "b"]}, index=[1, 0])
    frame["answer"] = llm.map(frame["note"], template=template).to_frame()["text"]
    assert list(frame["answer"]) == [here.sim.answer("a"), here.sim.answer("b")]


def test_columns_whose_names_are_the_same_as_text_are_refused(llm):
    with pytest.raises(ConfigError, match="the same name"):
        llm.map(pandas.DataFrame([["a", "b"]], columns=[0, "0"]), template="{0}")


def test_a_frame_and_its_parquet_file_are_the_same_requests(here, llm):
    arrow = pytest.importorskip("pyarrow")
    frame = pandas.DataFrame({"when": pandas.to_datetime(["2027-01-04"]), "top_p": [float("nan")]})
    table = arrow.table({name: arrow.array(frame[name].to_numpy()) for name in frame})  # NaN stays NaN
    pytest.importorskip("pyarrow.parquet").write_table(table, "in.parquet")
    for rows in frame, "in.parquet":
        llm.map(rows, template="{when}", store="journal")
    assert here.asked() == ["2027-01-04T00:00:00"]


def test_half_a_surrogate_pair_in_a_column_costs_no_results(llm):
    frame = llm.map([{"prompt": "a", "note": json.loads('"\\ud800"')}]).to_frame()
    assert list(frame["note"]) == ["\N{REPLACEMENT CHARACTER}"]


def test_counts_are_whole_numbers_even_with_no_rows(llm):
    assert llm.map([]).to_frame()["attempts"].dtype == "Int64"
