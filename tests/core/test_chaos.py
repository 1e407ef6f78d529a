"""Seeded mixes of retries, hedges, fallbacks, aborts and restarts, with and without a journal."""

import random
from collections import defaultdict

import anyio
import pytest

from streamkit_engine import Budget, Done, Limits, StreamQueue, Text, Timeouts, resumable
from streamkit_engine.errors import ConnectionLost, RateLimited
from streamkit_engine.state import StreamState
from tests.scripts import shown

pytestmark = pytest.mark.anyio

ANSWERS = ["abcdefgh", "abcdXY", "Zyxwvutsrq"]


class Journal:
    def __init__(self, chance):
        self.chance, self.chunks = chance, defaultdict(list)

    async def claim(self, claims):
        await anyio.sleep(self.chance.choice([0, 0.1]))
        for claim in claims:
            self.chunks[claim.id].clear()
        return [None] * len(claims)

    async def write(self, entries):
        await anyio.sleep(self.chance.choice([0, 0.1]))
        for entry in entries:
            self.chunks[entry.id] += entry.chunks
        return []


@pytest.mark.parametrize("seed", range(8))
async def test_every_consumer_holds_one_whole_answer(seed):
    chance, limits, running = random.Random(seed), Limits(), []
    called, flushed = defaultdict(list), defaultdict(list)
    journal = Journal(chance) if seed % 2 else None

    async def reply(attempt=None):
        so_far = attempt.text_so_far if attempt else ""
        text = chance.choice([answer for answer in ANSWERS if answer.startswith(so_far)])
        running.append(text)
        try:
            for letter in text[len(so_far) :]:
                await anyio.sleep(chance.choices([0, 0.02, 0.3, 5], [20, 20, 5, 1])[0])
                if chance.random() < 0.08:
                    raise chance.choice([ConnectionLost, ConnectionLost, RateLimited])("no")
                yield Text(letter)
            yield Done()
        finally:
            running.pop()

    def meddle(odds):
        if chance.random() < odds:
            stream = chance.choice(streams)
            chance.choice([stream.abort, stream.restart, stream.restart])()

    def on_chunk(stream, chunk):
        called[stream.id].append(chunk)
        meddle(0.02)

    def on_flush(updates):
        for update in updates:
            flushed[update.id] += update.chunks
        meddle(0.02)

    options = {"limits": limits, "timeouts": Timeouts(idle=2), "hedge": 0.1, "fallback": [reply]}
    async with StreamQueue(
        8,
        on_chunk=on_chunk,
        on_flush=on_flush,
        on_done=lambda stream: meddle(0.1),
        journal=journal,
        budget=Budget(stream=30),
    ) as queue:
        sources = [resumable(reply, **options), resumable(reply, reply, **options)]
        streams = [queue.enqueue(sources[n % 2], id=str(n)) for n in range(30)]
        read = {stream.id: aiter(stream) for stream in streams}

    assert not running and queue.statistics().done > 10
    for stream in streams:
        assert stream.status.finished
        assert shown(called[stream.id]) == shown(flushed[stream.id]) == stream.text
        if stream.status == "done":
            assert stream.text in ANSWERS
            assert shown([chunk async for chunk in read[stream.id]]) == stream.text
            assert not journal or StreamState(journal.chunks[stream.id]).text == stream.text
