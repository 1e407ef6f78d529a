"""What a later run reuses, what it asks for again, and what it never destroys."""

import gzip
import json
import os
from pathlib import Path

import pytest

from streamkit_engine.testing import Reply

PROMPTS = [f"prompt {number}" for number in range(6)]


def numbered(request):
    return f"answer {request.attempt}"


def test_a_rerun_takes_untried_rows_first(here):
    here.serve(faults=lambda request: 400)
    here.write(PROMPTS)
    here.run("--limit", "3")
    sim = here.serve()
    assert here.run("--concurrency", "1").code == 0
    assert [request.prompt for request in sim.requests] == PROMPTS[3:] + PROMPTS[:3]


def test_adding_samples_or_models_asks_only_for_the_new_ones(here):
    sim = here.serve(reply=lambda request: f"{request.model} {request.body['seed']}")
    here.write([{"id": "a", "prompt": "one", "seed": 5}, {"prompt": "two", "seed": 1}])
    here.run()
    here.run("--samples", "2")
    assert len(sim.requests) == 4
    assert here.run("--samples", "2", "--model", "openai:other", "--model", "openai:any").code == 0
    assert {request.body["model"] for request in sim.requests[4:]} == {"other"}
    assert [(row["id"], row["model"], row["sample"], row["text"]) for row in here.read()] == [
        (id, f"openai:{model}", sample, f"{model} {seed + sample - 1}")
        for id, seed in (("a", 5), (2, 1))
        for model in ("other", "any")
        for sample in (1, 2)
    ]
    assert (len(sim.requests), here.status()["total"]) == (8, 8)


def test_a_model_can_have_an_address_of_its_own_and_gets_no_others_key(here):
    first, second = here.serve(), here.serve(elsewhere=True)
    here.write(["one"])
    assert here.run("--model", f"openai:a@{first.url}", "--model", "openai:b").code == 0
    [own], [usual] = first.requests, second.requests
    assert (own.body["model"], "authorization" in own.headers, "authorization" in usual.headers) == (
        "a",
        False,
        True,
    )


def test_a_model_that_is_refused_stops_no_other(here):
    here.serve(models=["any"])
    here.write(PROMPTS)
    ended = here.run("--model", "openai:typo", "--model", "openai:any", "--concurrency", "1")
    assert (ended.code, "the job was stopped" in ended.err) == (1, True)
    assert {(row["model"], row["status"] == "done") for row in here.read()} == {
        ("openai:typo", False),
        ("openai:any", True),
    }


def test_redo_chooses_rows_by_id_or_finish_reason(here):
    odd = {"cut": Reply("a", finish_reason="length"), "blank": " "}
    here.serve(reply=lambda r: odd[r.prompt] if r.prompt in odd and r.attempt == 1 else numbered(r))
    here.write(["one", "two", "cut", "blank"])
    assert "4 done (1 cut by the token limit, 1 empty)" in here.run().err
    assert here.run("--redo", "2,length", "--redo", "empty").code == 0
    assert here.run().code == 0
    assert [row["text"] for row in here.read()] == ["answer 1", "answer 2", "answer 2", "answer 2"]
    here.run("--redo", "id=2")
    assert (here.read()[1]["text"], len(here.asked())) == ("answer 3", 8)
    ended = here.run("--redo", "1,lenght")
    assert (ended.code, "'lenght', which is neither" in ended.err, len(here.asked())) == (2, True, 8)


def test_a_redo_that_was_stopped_carries_on_and_costs_the_output_nothing(here):
    here.serve(reply=numbered, tokens=50)
    here.write(PROMPTS)
    here.run()
    redo = ["--redo", "stop", "--concurrency", "1"]
    assert "left as it was" in here.run(*redo, "--token-budget", "15").err
    assert {row["text"] for row in here.read()} == {"answer 1"}
    assert here.run(*redo).code == 0
    assert [row["attempts"] for row in here.read()].count(1) >= 5
    assert len(here.asked()) <= 2 * len(PROMPTS) + 1


def test_another_token_limit_asks_again_only_for_the_rows_that_it_changes(here):
    here.serve(reply=lambda request: " ".join(["word"] * int(request.prompt)))
    here.write(["2", "6", "20", {"prompt": "9", "max_tokens": 4}])
    for limit, asked in [("4", "2 6 20 9"), ("10", "6 20"), (None, "20"), ("30", ""), ("5", "6 20")]:
        before = len(here.sim.requests)
        assert here.run(*(["--max-tokens", limit] if limit else [])).code == 0
        assert sorted(request.prompt for request in here.sim.requests[before:]) == sorted(asked.split())
        lengths = [len(row["text"].split()) for row in here.read()]
        assert lengths == [*(min(whole, int(limit or 99)) for whole in (2, 6, 20)), 4]


def test_a_limit_can_be_added_to_a_job_of_the_first_release(here):
    packed = Path(__file__).parents[1] / "released/1d894b4/plain.jsonl.journal.gz"
    Path("out.jsonl.journal").write_bytes(gzip.decompress(packed.read_bytes()))
    here.serve()
    here.write([{"prompt": "plain"}])
    assert (here.run("--model", "openai:m", "--max-tokens", "99").code, here.asked()) == (0, [])


def test_answers_from_another_address_are_reused_or_redone_only_when_asked(here):
    first = here.serve(reply=lambda request: "first")
    here.write(["one", "two"])
    here.run()
    second = here.serve(elsewhere=True, reply=lambda request: "second")

    def texts(*options):
        assert here.run(*options).code == 0
        return {row["text"] for row in here.read()}

    ended = here.run()
    assert (ended.code, first.url in ended.err, "--other-answers redo" in ended.err) == (2, True, True)
    assert texts("--other-answers", "redo") == texts("--other-answers", "redo") == texts() == {"second"}
    assert texts("--base-url", first.url) == {"first"}
    assert texts("--base-url", first.url, "--base-url", second.url) == {"second"}
    third = here.serve(elsewhere=True)
    assert texts("--other-answers", "reuse") == texts() == {"second"}
    assert [len(each.requests) for each in (first, second, third)] == [2, 2, 0]
    assert here.read()[0]["endpoint"] == f"{second.url}/v1"


def test_an_address_that_gave_no_answers_raises_no_question(here):
    here.serve(api_key="another")
    here.write(["one"])
    assert here.run().code == 1
    here.serve(elsewhere=True)
    assert here.run().code == 0


@pytest.mark.parametrize("mistake", [["--model", "openai:typo"], ["--param", "seed=1"]])
def test_a_mistake_does_not_replace_a_fuller_output(here, mistake):
    here.serve(models=["any"], faults=lambda request: 400 if "seed" in request.body else None)
    here.write(PROMPTS)
    here.run()
    whole = here.read()
    ended = here.run(*mistake, "--quiet")
    assert (ended.code, here.read()) == (1, whole)
    assert "This run's rows are in out.partial.jsonl" in ended.err
    assert [row["status"] == "done" for row in here.read("out.partial.jsonl")] == [False] * 6
    here.run(*mistake, "--overwrite")
    assert ("done" in {row["status"] for row in here.read()}, os.path.exists("out.partial.jsonl")) == (
        False,
        False,
    )
    assert (here.run().code, here.read()) == (0, whole)


def test_someone_elses_file_is_not_taken_for_the_partial_output(here):
    here.serve(models=["any"])
    here.write(["one"])
    here.run()
    Path("out.partial.jsonl").write_text("mine")
    assert "rows are in the journal" in here.run("--model", "openai:typo").err
    here.run("--samples", "2")
    assert Path("out.partial.jsonl").read_text() == "mine"


def test_a_damaged_journal_costs_only_what_cannot_be_read(here):
    sim = here.serve(reply=lambda request: f"the answer to {request.prompt}.")
    here.write(prompts := [f"prompt {number}" for number in range(40)])
    here.run()
    journal = Path("out.jsonl.journal")
    journal.write_bytes(journal.read_bytes().replace(b"answer to prompt 7.", b"answer to prompt 6."))
    ended = here.run()
    assert (ended.code, "39 answers could be saved" in ended.err) == (0, True)
    assert [request.prompt for request in sim.requests[40:]] == ["prompt 7"]
    assert [row["text"] for row in here.read()] == [f"the answer to {prompt}." for prompt in prompts]
    assert os.path.exists("out.jsonl.journal.damaged")


def test_a_stored_answer_that_breaks_its_schema_is_asked_for_again(here, monkeypatch):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
    here.serve(reply=lambda r: "```json\n{}\n```" if r.prompt == "good" or r.attempt > 1 else "Sure!")
    here.write(["good", "bad"])
    with monkeypatch.context() as unchecked:  # as the first release was
        unchecked.setattr("streamkit_engine.agents.output.check_for", lambda params: None)
        here.run("--param", f"response_format={json.dumps(schema)}")
    assert here.run("--param", f"response_format={json.dumps(schema)}").code == 0
    assert [(row["text"], row["output"]) for row in here.read()] == [("{}", {})] * 2
    assert here.asked() == ["bad", "bad", "good"]


def test_a_long_request_is_not_stored_and_its_cut_answer_is_still_continued(here):
    sim = here.serve(faults=lambda request: "reset" if request.attempt <= 2 else None)
    here.write([{"prompt": "word " * 20_000, "seed": 1}])
    options = ["--samples", "2", "--resume", "prefill"]
    assert here.run(*options, "--stream-token-budget", "1").code == 1
    assert here.run(*options).code == 0
    assert [(row["text"], row["attempts"] > 1) for row in here.read()] == [
        (sim.answer("word " * 20_000), True)
    ] * 2
    assert b"word word" not in Path("out.jsonl.journal").read_bytes()
