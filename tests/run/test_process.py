"""What takes a process of its own: signals, pipes, terminals and a disk that fills up."""

import csv
import json
import os
import signal
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")

PROMPTS = [f"prompt {number}" for number in range(6)]


def interrupt(process, number=signal.SIGINT):
    process.send_signal(number)
    assert any(line.startswith("Stopping") for line in process.stderr)


@pytest.mark.parametrize(("number", "options"), [("SIGINT", "--concurrency=1"), ("SIGTERM", "--rpm=1")])
def test_one_signal_lets_running_streams_end_and_starts_no_more(here, number, options):
    sim = here.serve(tokens=20, tokens_per_second=10)
    here.write(PROMPTS)
    process = here.start(options)
    here.wait_until(lambda: sim.requests)
    interrupt(process, getattr(signal, number))
    err = process.stderr.read()
    assert (process.wait(), "again to carry on" in err, "Traceback" in err) == (130, True, False)
    assert [(row["status"], row["attempts"]) for row in here.read()] == [("done", 1)] + [("pending", 0)] * 5
    assert here.asked() == PROMPTS[:1]


def test_two_signals_save_and_leave_and_the_next_run_continues(here):
    sim = here.serve(tokens=60, faults=["stall"])
    here.write(PROMPTS)
    process = here.start("--model", "sim:any")
    here.wait_until(lambda: here.status()["counts"].get("streaming") == 6)
    here.wait_until(lambda: sim.statistics().tokens_generated == 180)

    assert here.command("status", "out.jsonl").out.startswith("Running: 6 rows")
    second = here.run()
    assert (second.code, "in use by another run" in second.err) == (2, True)

    interrupt(process)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert [(row["status"], bool(row["text"])) for row in here.read()] == [("pending", True)] * 6
    assert here.command("status", "out.jsonl").out.startswith("Stopped: 6 rows")
    assert here.run("--model", "sim:any").code == 0
    assert [row["text"] for row in here.read()] == list(map(sim.answer, PROMPTS))
    assert sum(request.tokens_sent for request in sim.requests if request.prompt in PROMPTS) == 6 * 60


def test_piped_rows_start_as_they_come_and_a_bad_one_ends_the_input(here):
    sim = here.serve()
    process = here.start(input="-", output=None)
    print('{"prompt": "one"}', file=process.stdin, flush=True)
    assert json.loads(process.stdout.readline())["text"] == sim.answer("one")
    out, err = process.communicate('{"prompt": "two"}\n{"prompt": 3}\n{"prompt": "four"}\n')
    assert (process.returncode, json.loads(out)["id"], "line 3" in err) == (2, 2, True)


def test_a_pipe_that_goes_bad_does_not_shorten_the_output(here):
    here.serve()
    here.write(["one", "two"])
    here.run()
    process = here.start(input="-")
    _, err = process.communicate('{"prompt": "one"}\n{"prompt": 2}\n')
    assert (process.returncode, "left as it was" in err, len(here.read())) == (2, True, 2)


def test_a_signal_ends_the_wait_for_a_pipe(here):
    here.serve()
    process = here.start("--output-format", "csv", input="-", output=None)
    print('{"prompt": "one", "topic": "x"}', file=process.stdin, flush=True)
    assert json.loads(next(csv.DictReader(process.stdout))["other_columns"]) == {
        "prompt": "one",
        "topic": "x",
    }
    process.send_signal(signal.SIGINT)
    assert (process.wait(), "Traceback" in process.stderr.read()) == (130, False)


def test_a_closed_pipe_ends_the_job_quietly(here):
    here.serve()
    here.write([f"prompt {number}" for number in range(5000)])
    process = here.start("--quiet", output=None)
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")
    assert len(here.asked()) < 5000


def test_a_full_disk_is_explained_and_loses_nothing(here):
    import resource

    sim = here.serve(tokens=200)
    here.write(prompts := [f"prompt {number}" for number in range(300)])
    limit = (400_000, 400_000)
    process = here.start(
        "--concurrency=8", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    _, err = process.communicate()
    assert (process.returncode, "disk" in err, "Traceback" in err) == (1, True, False)
    assert not Path("out.jsonl").exists()
    kept = here.status()["counts"]["done"]
    here.serve(tokens=200)
    assert (here.run().code, len(here.asked())) == (0, 300 - kept)
    assert [row["text"] for row in here.read()] == list(map(sim.answer, prompts))


def test_a_terminal_gets_a_live_view_in_which_model_text_is_inert(here, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    here.serve(reply=lambda request: "\x1b]0;title\x07 \x9b31m [red]word " * 10, tokens_per_second=30)
    here.write(["one"])
    ours, theirs = os.openpty()
    process = here.start(output=None, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as screen:
        while b"0 failed" not in shown:
            shown += screen.read(4096)
    assert process.wait() == 0
    assert all(
        part in shown.decode() for part in ("1 streaming", "␛]0;title", "[red]word", '"status":"done"')
    )
    assert not any(code in shown.decode() for code in ("\x1b]0", "\x9b"))
