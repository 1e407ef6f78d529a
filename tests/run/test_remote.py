"""A job spread over real workers, through a real Redis."""

import signal

import pytest

PROMPTS = [f"prompt {number}" for number in range(12)]


@pytest.fixture
def arguments(redis_url):
    return ["run", "in.jsonl", "-o", "out.jsonl", "--store", redis_url]


def start_worker(here, url, concurrency):
    model = ["--model", "openai:any", "--base-url", here.sim.url]
    return here.spawn("worker", "--store", url, *model, "--concurrency", str(concurrency))


def test_workers_share_a_job_and_a_second_run_retries_only_what_failed(here, redis_url, arguments):
    sim = here.serve(faults=lambda r: 400 if (r.prompt, r.attempt) == ("prompt 3", 1) else None)
    here.write([{"prompt": prompt, "n": number} for number, prompt in enumerate(PROMPTS)])
    for _ in range(2):
        start_worker(here, redis_url, 2)
    ended = here.command(*arguments, "--concurrency", "5")
    assert (ended.code, "11 done, 1 failed" in ended.err) == (1, True)
    status = here.status("out.jsonl", "--store", redis_url)
    assert (status["counts"]["done"], status["failures"][0]["id"]) == (11, 4)
    assert here.status(redis_url)["counts"] == status["counts"]
    assert "add the --store URL" in here.command("status", "out.jsonl").err

    assert here.command(*arguments).code == 0
    assert [(row["n"], row["text"]) for row in here.read()] == list(enumerate(map(sim.answer, PROMPTS)))
    assert here.asked() == sorted([*PROMPTS, "prompt 3"])

    printed = here.command("run", "in.jsonl", "--store", redis_url, "--limit", "2")
    assert sorted(row["text"] for row in printed.rows) == sorted(map(sim.answer, PROMPTS[:2]))
    assert len(here.asked()) == len(PROMPTS) + 3  # another job, so samples of its own


def test_an_interrupt_takes_back_the_rows_that_no_worker_has_begun(here, redis_url, arguments):
    sim = here.serve(reply=lambda r: "word " * (40 if len(sim.requests) == 1 else 1), tokens_per_second=20)
    here.write(PROMPTS)
    start_worker(here, redis_url, 1)
    process = here.spawn(*arguments)
    here.wait_until(lambda: here.status(redis_url)["counts"].get("streaming"))
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert sorted(row["status"] for row in here.read()) == ["done"] + ["pending"] * 11
    assert (here.command(*arguments).code, here.asked()) == (0, sorted(PROMPTS))


def test_a_budget_that_workers_would_ignore_is_refused(here, arguments):
    here.write(PROMPTS)
    ended = here.command(*arguments, "--token-budget", "100")
    assert (ended.code, "cannot be kept on workers" in ended.err) == (2, True)
