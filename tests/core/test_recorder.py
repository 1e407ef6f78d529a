"""The queue against a journal that is slow, fails, hangs or gives a stream to someone else."""

import anyio
import pytest

from streamkit_engine import Source, StreamQueue
from streamkit_engine.errors import JournalError, TakenOver
from tests.scripts import answer, in_turn, shown

pytestmark = pytest.mark.anyio


class Journal:
    def __init__(self, claiming=0, writing=0, broken=False, refusals=0):
        self.claiming, self.writing, self.broken, self.refusals = claiming, writing, broken, refusals
        self.entries = []

    async def claim(self, claims):
        await anyio.sleep(self.claiming)
        self.entries.clear()
        return [None] * len(claims)

    async def write(self, entries):
        await anyio.sleep(self.writing)
        if self.broken:
            raise JournalError("the disk is full")
        if self.refusals:
            self.refusals -= 1
            return [entry.id for entry in entries]
        self.entries += entries
        return []


@pytest.mark.parametrize("hang", ["claiming", "writing"])
async def test_a_journal_that_hangs_does_not_hold_a_cancelled_block(hang):
    began = anyio.current_time()
    with anyio.move_on_after(10):
        async with StreamQueue(journal=Journal(**{hang: 1000})) as queue:
            stream = queue.enqueue(answer("a"), id="a")
    assert anyio.current_time() - began < 16
    assert stream.status == "aborted"


async def test_a_stream_whose_end_cannot_be_stored_still_ends():
    with pytest.raises(JournalError):
        async with StreamQueue(journal=Journal(broken=True)) as queue:
            stream = queue.enqueue(answer("a"), id="a")
    assert (stream.status, stream.text) == ("aborted", "a")


async def test_a_bug_in_on_flush_does_not_cut_the_last_write_short():
    journal = Journal(writing=1)
    with pytest.raises(ZeroDivisionError):
        async with StreamQueue(journal=journal, on_flush=lambda updates: 1 / 0) as queue:
            queue.enqueue(answer("a"), id="a")
    assert journal.entries[-1].status == "done"


async def test_nothing_of_a_run_that_was_taken_over_is_written_later():
    journal, errors = Journal(writing=1, refusals=1), []

    def on_error(stream):
        errors.append(type(stream.error))
        stream.restart()

    async with StreamQueue(journal=journal, on_error=on_error) as queue:
        stream = queue.enqueue(in_turn(answer("old", 0.5, "er"), answer(3, "new")), id="a")
    assert (errors, stream.result().text) == ([TakenOver], "new")
    assert shown(chunk for entry in journal.entries for chunk in entry.chunks) == "new"


async def test_a_cancelled_block_hands_its_streams_over_before_they_unwind():
    handed_over = []

    class Waiting(Source):
        async def run(self, sink):
            try:
                await anyio.sleep_forever()
            finally:
                handed_over.append(sink.handed_over)

    with anyio.move_on_after(1):
        async with StreamQueue(journal=Journal()) as queue:
            queue.enqueue(Waiting(), id="a")
            try:
                await anyio.sleep_forever()
            finally:
                await anyio.lowlevel.cancel_shielded_checkpoint()
                await anyio.lowlevel.cancel_shielded_checkpoint()
    assert handed_over == [True]
