"""A job spread over real workers, through a real Redis."""

import os
import signal

import anyio
import pytest

from streamkit_engine.workers import RedisService

PROMPTS = [f"prompt {number}" for number in range(12)]


@pytest.fixture
def arguments(redis_url):
    return ["run", "in.jsonl", "-o", "out.jsonl", "--store", redis_url]


def start_worker(here, url, concurrency, name="any"):
    model = ["--model", f"openai:{name}", "--base-url", here.sim.url]
    return here.spawn("worker", "--store", url, *model, "--concurrency", str(concurrency))


def wait_for_workers(here, url, count):
    async def live():
        async with RedisService(url) as service:
            return len(await service.workers())

    here.wait_until(lambda: anyio.run(live) == count)


def test_answers_are_not_reused_once_the_workers_have_another_model(here, redis_url, arguments):
    here.serve()
    here.write(["hi"])
    for name, asked in ("old", 1), ("old", 1), ("new", 2):
        worker = start_worker(here, redis_url, 1, name)
        wait_for_workers(here, redis_url, 1)
        assert here.command(*arguments).code == 0
        assert (here.read()[0]["model"], len(here.asked())) == (f"openai:{name}", asked)
        worker.terminate()
        wait_for_workers(here, redis_url, 0)


def test_a_halted_worker_is_reported(here, redis_url, arguments):
    refusal = 401
    sim = here.serve(faults=lambda request: refusal)
    here.write(["hi"])
    start_worker(here, redis_url, 1)
    process = here.spawn(*arguments)
    assert any("A worker has halted" in line for line in process.stderr)
    refusal = None
    start_worker(here, redis_url, 1)  # sooner than the first would try again
    assert (process.wait(30), here.read()[0]["text"]) == (0, sim.answer("hi"))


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
    assert here.status()["counts"] == status["counts"]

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


def test_answers_outlast_redis_and_fit_their_schema(here, redis_server, redis_url, arguments):
    here.serve(reply=lambda r: '"no"' if (r.prompt, r.attempt) == ("b", 1) else '{"value": 7}')
    here.write(["a", "b"])
    start_worker(here, redis_url, 2)
    command = [*arguments, "--schema", '{"type": "integer"}', "--price", "1,1"]
    here.command(*command)  # a worker may have asked again by itself
    assert here.command(*command).code == 0
    asked = len(here.asked())
    redis_server.command("FLUSHALL")
    os.remove("out.jsonl")
    assert (here.command(*command).code, len(here.asked())) == (0, asked)
    assert [(row["output"], row["cost"] > 0) for row in here.read()] == [(7, True)] * 2


def test_a_budget_that_workers_would_ignore_is_refused(here, arguments):
    here.write(PROMPTS)
    ended = here.command(*arguments, "--token-budget", "100")
    assert (ended.code, "cannot be kept on workers" in ended.err) == (2, True)


def test_a_model_that_is_named_must_be_the_workers(here, redis_url, arguments):
    here.serve()
    here.write(["hi"])
    early = here.spawn(*arguments, "--model", "openai:other")
    assert "No worker is running yet" in early.stderr.readline()
    start_worker(here, redis_url, 1)
    assert (early.wait(30), here.asked()) == (2, [])
    assert "the workers run openai:any" in early.stderr.read()
    assert (here.command(*arguments, "--model", "openai:any").code, here.asked()) == (0, ["hi"])


def test_a_parameter_that_workers_do_not_take_is_refused(here, arguments):
    here.write(["hi"])
    ended = here.command(*arguments, "--param", "previous_response_id=x")
    assert (ended.code, "cannot set previous_response_id; they may set" in ended.err) == (2, True)


def test_a_full_redis_stops_the_job_and_the_next_run_carries_on(here, redis_server, redis_url, arguments):
    here.serve()
    here.write(PROMPTS)
    start_worker(here, redis_url, 4)
    assert here.command(*arguments, "--limit", "4").code == 0
    redis_server.command("CONFIG", "SET", "maxmemory", "1")
    try:
        ended = here.command(*arguments)
    finally:
        redis_server.command("CONFIG", "SET", "maxmemory", "0")
    assert (ended.code, "is full" in ended.err, "to carry on" in ended.err) == (1, True, True)
    assert (len(here.read()), here.command(*arguments).code, here.asked()) == (4, 0, sorted(PROMPTS))
