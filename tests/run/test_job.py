"""Running a job, and running it again."""

import os
import signal
from pathlib import Path

import anyio
import pytest

from streamkit_engine import StreamQueue
from streamkit_engine.testing import Fault, Reply

PROMPTS = [f"prompt {number}" for number in range(6)]


def test_rows_come_out_whole_and_in_order_over_a_flaky_connection(here):
    sim = here.serve(faults=lambda r: "reset" if r.attempt == 1 and r.prompt.endswith("0") else None)
    here.write([{"id": 6 - n, "prompt": prompt, "topic": [n]} for n, prompt in enumerate(PROMPTS)])
    ended = here.run()
    assert (ended.code, ended.out) == (0, "")
    assert [(row["id"], row["status"], row["text"], row["topic"]) for row in here.read()] == [
        (6 - n, "done", sim.answer(prompt), [n]) for n, prompt in enumerate(PROMPTS)
    ]
    assert "6 done, 0 failed\n" in ended.err
    assert "tokens/s), 1 retry (1 ConnectionLost)" in ended.err
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl", "out.jsonl.journal"]
    assert b"made-up-key" not in Path("out.jsonl.journal").read_bytes()


@pytest.mark.parametrize("with_ids", [False, True])
def test_adding_reordering_or_leaving_out_rows_redoes_nothing(here, with_ids):
    def write(prompts):
        here.write([{"id": prompt, "prompt": prompt} if with_ids else prompt for prompt in prompts])

    sim = here.serve()
    write(PROMPTS)
    here.run()
    assert here.run("--limit", "2").code == 0
    assert len(here.read()) == 2
    write(changed := ["new", *reversed(PROMPTS)])
    assert "7 done (6 by an earlier run)" in here.run().err
    assert [row["text"] for row in here.read()] == list(map(sim.answer, changed))
    assert here.asked() == sorted(changed)


def test_equal_prompts_are_separate_samples(here):
    here.serve(reply=lambda request: f"sample {request.attempt}")
    here.write(["same"] * 3)
    here.run()
    first = [row["text"] for row in here.read()]
    here.write(["same"] * 4)
    here.run()
    assert [row["text"] for row in here.read()][:3] == first
    assert len({row["text"] for row in here.read()}) == len(here.asked()) == 4


@pytest.mark.parametrize(
    "change", [["--model", "openai:other"], ["--param", "seed=1"], ["--system", "Be brief"]]
)
def test_a_changed_request_is_run_afresh_and_erases_nothing(here, change):
    here.serve()
    here.write([{"id": "a", "prompt": "one"}, "two"])
    for options, requests in [([], 2), (change, 4), ([], 4)]:
        assert here.run(*options).code == 0
        assert len(here.asked()) == requests


def test_a_changed_prompt_is_run_afresh_but_a_changed_column_is_not(here):
    here.serve()
    here.write([{"id": "a", "prompt": "one"}, {"id": "b", "prompt": "two"}])
    here.run()
    here.serve()
    here.write([{"id": "a", "prompt": "one", "note": "x"}, {"id": "b", "prompt": "three"}])
    here.run()
    assert (here.asked(), here.read()[0]["note"]) == (["three"], "x")


def test_failed_rows_are_shown_and_then_retried(here):
    here.serve(faults=lambda request: 400 if request.prompt == "bad" else None)
    here.write([{"id": "\x1b[31mx", "prompt": "bad"}, "good"])
    ended = here.run()
    assert (ended.code, [row["status"] for row in here.read()]) == (1, ["error", "done"])
    assert here.read()[0]["error"]["type"] == "ProviderError"
    status = here.command("status", "out.jsonl").out
    assert "Finished: 2 rows (100% finished): 1 done, 1 failed" in status
    for text in (ended.err, status):
        assert "[31mx: ProviderError: HTTP 400" in text
        assert "\x1b" not in text
    here.serve()
    assert (here.run().code, here.asked()) == (0, ["bad"])


def test_answers_cut_by_the_token_limit_are_counted(here):
    here.serve()
    here.write([{"prompt": "one", "max_tokens": 3}, "two"])
    ended = here.run()
    assert (ended.code, "1 cut by the token limit" in ended.err) == (0, True)


@pytest.mark.parametrize("options", [{"api_key": "another"}, {"faults": lambda request: "quota"}])
def test_a_bad_key_or_spent_quota_stops_the_job_and_leaves_the_rest_untried(here, options):
    here.serve(**options)
    here.write([f"prompt {number}" for number in range(300)])
    ended = here.run("--concurrency", "4")
    assert (ended.code, "the job was stopped: HTTP 4" in ended.err) == (1, True)
    assert len(here.asked()) <= 4
    assert {(row["status"], row["attempts"], row["error"]) for row in here.read()[4:]} == {
        ("pending", 0, None)
    }
    assert here.status()["counts"]["pending"] >= 296
    assert "made-up-key" not in ended.err + Path("out.jsonl").read_text()
    here.serve()
    assert here.run().code == 0


def test_token_budgets(here):
    here.serve(tokens=50)
    here.write(PROMPTS)
    ended = here.run("--token-budget", "120", "--concurrency", "1")
    assert (ended.code, "budget of 120 tokens" in ended.err) == (1, True)
    statuses = [row["status"] for row in here.read()]
    assert (statuses[:2], statuses[3:], len(here.asked()) <= 3) == (["done"] * 2, ["pending"] * 3, True)

    here.serve(reply=lambda r: "word " * (500 if r.prompt == PROMPTS[3] else 3), tokens_per_second=1000)
    assert here.run("--stream-token-budget", "200").code == 1
    assert [row["id"] for row in here.read() if row["status"] != "done"] == [4]


def test_bad_input_is_refused_before_any_request(here):
    here.serve()
    here.write([{"id": 1, "prompt": "one"}, {"id": 1, "prompt": "two"}])
    ended = here.run()
    assert (ended.code, "line 2" in ended.err, here.asked(), os.listdir()) == (2, True, [], ["in.jsonl"])
    assert "--model is needed" in here.command("run", "in.jsonl").err


def test_the_model_option_wins_over_the_rows_and_says_so_once(here):
    sim = here.serve()
    here.write(
        [{"prompt": "a", "model": "any"}, {"prompt": "b", "model": "x"}, {"prompt": "c", "model": "y"}]
    )
    assert here.run().err.count("The input names the model") == 1
    assert {request.body["model"] for request in sim.requests} == {"any"}


def test_input_options(here):
    sim = here.serve()
    Path("cities").write_text("city;size\nOslo;1\n")
    here.run("--input-format", "csv", "--template", "Describe {city}", "--param", "seed=3", input="cities")
    assert (sim.requests[0].prompt, sim.requests[0].body["seed"]) == ("Describe Oslo", 3)
    assert (here.read()[0]["city"], here.read()[0]["size"]) == ("Oslo", "1")


def test_tools_run_once_even_if_the_job_fails_after_them(here):
    Path("job_tools.py").write_text(
        "def note(text: str) -> str:\n    print(text, file=open('calls', 'a'), flush=True)\n    return 'ok'\n"
    )
    here.serve(tool_steps=1, faults=[None, Fault("status", status=400)])
    here.write(["one"])
    assert here.run("--tools", "job_tools:note").code == 1
    assert here.run("--tools", "job_tools:note").code == 0
    assert (Path("calls").read_text(), here.read()[0]["tool_calls"]) == ("one/0\n", [])
    here.serve(reply=lambda request: Reply("without"))
    here.run()
    assert here.read()[0]["text"] == "without"


def test_status_of_what_is_no_job(here):
    here.write(["one"])
    for name, message in [("in.jsonl", "not a streamkit journal"), ("out.jsonl", "no journal at out.jsonl.")]:
        ended = here.command("status", name)
        assert (ended.code, message in ended.err) == (2, True)


def test_a_row_that_finds_room_just_as_the_job_stops_does_not_hold_it_open(here, monkeypatch):
    submit = StreamQueue.submit

    async def submit_after_a_signal(queue, *arguments, **options):
        signal.raise_signal(signal.SIGINT)
        with anyio.CancelScope(shield=True):
            while queue.concurrency:
                await anyio.lowlevel.checkpoint()
            return await submit(queue, *arguments, **options)

    monkeypatch.setattr(StreamQueue, "submit", submit_after_a_signal)
    here.serve()
    here.write(PROMPTS)
    assert (here.run().code, here.asked()) == (130, [])


def test_max_tokens_limits_the_rows_that_set_none(here):
    here.serve()
    here.write([{"prompt": "one", "max_tokens": 3}, "two"])
    assert "2 done (2 cut by the token limit), 0 failed" in here.run("--max-tokens", "2").err
    assert [row["usage"]["output_tokens"] for row in here.read()] == [3, 2]


def test_rows_that_failed_alike_share_a_line_and_hide_no_other_cause(here):
    here.serve(faults=lambda request: 422 if request.prompt == "odd" else 400)
    here.write([*PROMPTS, "odd"])
    first, second = [line for line in here.run().err.splitlines() if line.startswith("  ")]
    assert first.startswith("  1 and 5 more: ProviderError: HTTP 400")
    assert second.startswith("  7: ProviderError: HTTP 422")
