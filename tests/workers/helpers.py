import inspect
from contextlib import asynccontextmanager

import anyio

from streamkit_engine import Client, StreamState
from streamkit_engine.workers import Job, Worker


def job(prompt, **params):
    return Job([{"role": "user", "content": prompt}], params)


def jobs(count):
    return {f"s{number}": job(f"s{number}") for number in range(count)}


def client(sim, **options):
    return Client("openai:any", base_url=sim.url, **{"api_key": "none", **options})


@asynccontextmanager
async def worker(url, sim, concurrency=64, **options):
    async with client(sim, **options) as llm, Worker(url, llm, concurrency=concurrency) as running:
        yield running


async def until(condition):
    with anyio.fail_after(40):
        while not (await found if inspect.isawaitable(found := condition()) else found):
            await anyio.sleep(0.02)


async def until_count(service, status, count):
    async def reached():
        return (await service.store.counts())[status] >= count

    await until(reached)


async def followed(service, id, after=0):
    with anyio.fail_after(40):
        return StreamState(
            [c async for batch in service.follow(id, after) for _, e in batch for c in e.chunks]
        )


async def results(service, ids):
    with anyio.fail_after(40):
        return {id: StreamState(record.entry.chunks) async for id, record in service.as_finished(ids)}
