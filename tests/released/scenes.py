"""What a user did with a released version, and does again with this one.

To store a release's files, run this from a checkout of that release, with it first on the path:
`PYTHONPATH=. python PATH/scenes.py FOLDER`. Never make a folder anew.
"""

import gzip
import socket
import sys
import tempfile
from pathlib import Path

import anyio

from streamkit_engine import Agent, Chat, Client, tool
from streamkit_engine.cli import main
from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.testing import Simulator
from streamkit_engine.workers import Job, LocalService, RedisService, Worker

ROWS = """\
{"prompt": "plain"}
{"prompt": "plain"}
{"id": "own", "prompt": "café", "system": "Be brief.", "temperature": 0, "max_tokens": 5, "note": "carried"}
{"id": 7, "messages": [{"role": "user", "content": "listed"}], "params": {"stop": ["x"], "seed": 1}}
{"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "batch"}]}}
"""  # noqa: E501
TABLE = "id,topic,label\n1,rivers,a\n2,stones,b\n"
SIMULATED = {"tokens": 8, "tool_steps": 1, "seed": 1}
THIRTY_YEARS = 10**9 - 1
paid = []


def look_up(city: str, days: int = 3) -> str:
    """Look up the weather.

    Args:
        city: Where, in English.
        days: How far ahead.

    Returns:
        A forecast.
    """
    return "sunny"


@tool(approval=True)
def pay(amount: int) -> str:
    """Pay someone."""
    paid.append(amount)
    return "paid"


def run_jobs(folder, url):
    """Returns the exit statuses."""
    (folder / "rows.jsonl").write_text(ROWS, "utf-8")
    (folder / "table.csv").write_text(TABLE)
    jobs = {
        "plain": ["rows.jsonl"],
        "template": ["table.csv", "--template", "On {topic}", "--system", "Be kind.", "--param", "top_p=1.0"],
        "tools": ["table.csv", "--template", "{topic}", "--tools", f"{__name__}:look_up"],
    }
    common = ["--model", "openai:m", "--base-url", url, "-q"]
    return [
        main(["run", str(folder / input), "-o", str(folder / f"{name}.jsonl"), *options, *common])
        for name, (input, *options) in jobs.items()
    ]


def job(prompt):
    return Job([{"role": "user", "content": prompt}], {"temperature": 0})


async def stored(service, id, wanted):
    """The stream's record, once `wanted(entry)` holds."""
    with anyio.fail_after(20):
        while not wanted((record := await service.store.get(id)).entry):
            await anyio.sleep(0.02)
    return record


def approvals(entry):
    return [chunk.id for chunk in entry.chunks if type(chunk).__name__ == "Approval"]


async def _submit(service):
    """One stream ends, and one is left waiting for a person."""
    for id in "done", "waiting":
        await service.submit(id, job(id))
    await stored(service, "waiting", approvals)
    [approval] = approvals((await stored(service, "done", approvals)).entry)
    await service.tell("done", f"approval:{approval}", {"approved": True, "reason": None})
    await stored(service, "done", lambda entry: entry.status == "done")


async def _serve_and_chat(folder, url, redis_url):
    async with Client("anthropic:m", base_url=url) as llm:
        agent = Agent(llm, [pay], system="Be careful.")
        async with SQLiteJournal(folder / "server.db") as store, LocalService(store, agent) as service:
            await _submit(service)
        async with RedisService(redis_url) as service, Worker(redis_url, agent, retention=THIRTY_YEARS):
            await _submit(service)
        async with Chat(Agent(llm, [look_up])) as chat:
            await chat.send("Hello").wait()
        chat.save(folder / "chat.json")


if __name__ == "__main__":
    from benchmarks.redis_server import RedisServer

    socket.gethostname = lambda: "host"  # which is part of a worker's name
    with tempfile.TemporaryDirectory() as name, Simulator(**SIMULATED) as sim:
        folder = Path(name)
        assert run_jobs(folder, sim.url) == [0, 0, 0]
        with RedisServer(folder / "redis") as redis:
            anyio.run(_serve_and_chat, folder, sim.url, redis.url)
            redis.command("SAVE")
        for made in [*folder.glob("*.jsonl*"), *folder.glob("[sc][eh]*"), folder / "redis/dump.rdb"]:
            if made.name != "rows.jsonl":
                Path(sys.argv[1], f"{made.name}.gz").write_bytes(gzip.compress(made.read_bytes(), mtime=0))
