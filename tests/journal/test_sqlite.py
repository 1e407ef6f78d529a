"""What is particular to the journal in a file."""

import asyncio
import gzip
import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from streamkit_engine import Done, Error, Reasoning, Status, StreamState, Text, ToolCallReady, Usage
from streamkit_engine.errors import JournalError
from streamkit_engine.journal import Claim, Entry, SQLiteJournal
from streamkit_engine.journal.sqlite_tables import Tables

pytestmark = pytest.mark.anyio
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")

PRELUDE = """
import anyio, os, sys
from streamkit_engine import Status, Text
from streamkit_engine.errors import JournalError
from streamkit_engine.journal import *
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job?#%.journal"


def entry(id, *chunks, status=Status.STREAMING):
    return Entry(id, list(chunks), status, 1, 0)


async def text_of(journal, id):
    return StreamState((await journal.get(id)).entry.chunks).text


ANSWERS = {number: f"<{number}>" * (3000 if number == 7 else 99) for number in range(100)}


async def fill(path):
    async with SQLiteJournal(path) as journal:
        await journal.claim([Claim(str(number), {"n": number}) for number in ANSWERS])
        await journal.write([entry(str(n), Text(ANSWERS[n]), Done(), status=Status.DONE) for n in ANSWERS])
        await journal.write_notes({"job": "kept"})


def python(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


async def test_a_version_1_file_opens(path):
    """Made by the first release, and left with entries in its log. Never make it anew."""
    path.write_bytes(
        gzip.decompress((Path(__file__).parents[1] / "released/1d894b4/log.journal.gz").read_bytes())
    )
    request = {"model": "sim:fast", "messages": [{"role": "user", "text": "é"}], "params": {"top_p": 1.0}}
    async with SQLiteJournal(path) as journal:
        done, failed, partial, new = await journal.claim(
            [Claim(id, request) for id in ("done", "failed", "partial", "new")]
        )
        assert await journal.note("name") == {"a": 1}
    state = StreamState(done.chunks)
    assert (done.status, state.reasoning, state.text, state.usage) == ("done", "Hm", "Hello", Usage(3, 4))
    assert (state.tool_calls[0].args, state.done) == ({"x": 1}, Done("tool_calls"))
    assert failed.chunks == [Error("No", "AuthFailed", 401)]
    assert partial == Entry("partial", [Text("One two")], Status.STREAMING, 2, 5, {"cursor": 7})
    assert new == Entry("new", [], Status.PENDING, 0, 0)


@posix
async def test_only_the_owner_can_read_it_or_its_side_files(path):
    before = os.umask(0)
    try:
        path.touch()
        async with SQLiteJournal(path) as journal:
            await journal.claim([Claim("a", None)])
            assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 4
    finally:
        os.umask(before)
    assert list(path.parent.iterdir()) == [path]


async def test_it_compacts_itself(path, monkeypatch):
    monkeypatch.setattr("streamkit_engine.journal.sqlite._LOG_BYTES", 50_000)
    ids = [f"a-stream-with-a-long-name-{number}" for number in range(100)]
    async with SQLiteJournal(path) as journal:
        await journal.claim([Claim(id, None) for id in ids])
        for _ in range(200):
            await journal.write([entry(id, Text("x")) for id in ids])
        with closing(sqlite3.connect(path)) as connection:
            assert connection.execute("SELECT sum(length(entries)) FROM log").fetchone()[0] < 60_000
        async with SQLiteJournal(path, read_only=True) as reader:
            assert await text_of(reader, ids[7]) == "x" * 200
    assert path.stat().st_size < 120_000


async def test_a_reader_left_far_behind_is_caught_up(path, monkeypatch):
    monkeypatch.setattr("streamkit_engine.journal.sqlite._RECENT_BYTES", 200)
    async with SQLiteJournal(path) as journal:
        await journal.claim([Claim("a", None)])
        await journal.write([entry("a", Text("first"), Usage(1, 1))])
        [(cursor, first)] = await journal.read("a")
        for _ in range(10):
            await journal.write([entry("a", Text("."), Usage(1, 1))])
        [(_, rest)] = await journal.read("a", cursor)
    state = StreamState(first.chunks + rest.chunks)
    assert (state.text, state.usage) == ("first" + "." * 10, Usage(11, 11))


async def test_what_a_killed_process_wrote_is_there(path):
    python(
        """
async def main():
    async with SQLiteJournal(sys.argv[1]) as journal:
        await journal.claim([Claim("a", 1), Claim("b", 1)])
        for word in ("one ", "two"):
            await journal.write([Entry(id, [Text(word)], Status.STREAMING, 1, 1) for id in "ab"])
        await journal.claim([Claim("b", 2)])
        os._exit(0)
anyio.run(main)
""",
        path,
    )
    for read_only in (True, False):
        async with SQLiteJournal(path, read_only=read_only) as journal:
            assert (await text_of(journal, "a"), await text_of(journal, "b")) == ("one two", "")
            assert await journal.in_use() is not read_only


async def test_a_second_writer_is_refused_but_readers_are_not(path):
    other = """
async def main():
    async with SQLiteJournal(sys.argv[1], read_only=True) as journal:
        print((await journal.get("a")).entry.chunks, await journal.in_use())
    try:
        await SQLiteJournal(sys.argv[1]).__aenter__()
    except JournalError as error:
        print(error)
anyio.run(main)
"""
    async with SQLiteJournal(path) as journal:
        await journal.claim([Claim("a", None)])
        await journal.write([entry("a", Text("one"))])
        with pytest.raises(JournalError, match="in use by another run"):
            await SQLiteJournal(path).__aenter__()
        seen, refusal = python(other, path).splitlines()
        assert (seen, "in use by another run" in refusal) == ("[Text(delta='one')] True", True)
        await journal.write([entry("a", Text(" two"))])
    async with SQLiteJournal(path, read_only=True) as journal:
        assert await text_of(journal, "a") == "one two"
        with pytest.raises(JournalError, match="read-only"):
            await journal.claim([Claim("b", None)])


def change(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


SPOILERS = {
    "text": (lambda path: path.write_text('{"prompt": "Hello"}\n' * 50), "not a streamkit journal"),
    "one byte": (lambda path: path.write_text("\n"), "not a streamkit journal"),
    "other database": (lambda path: (path.unlink(), change(path, "CREATE TABLE t (x)")), "not a streamkit"),
    "newer": (lambda path: change(path, "PRAGMA user_version = 2"), "newer streamkit-engine"),
}


@pytest.mark.parametrize("kind", SPOILERS)
async def test_a_file_that_cannot_be_used_is_named_and_left_alone(path, kind):
    spoil, message = SPOILERS[kind]
    await fill(path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(JournalError, match=message):
        await SQLiteJournal(path).__aenter__()
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


async def answers(journal):
    entries = await journal.claim([Claim(str(number), {"n": number}) for number in range(100)])
    return {int(e.id): StreamState(e.chunks).text for e in entries if e and e.status is Status.DONE}


async def test_a_changed_byte_never_passes_as_an_answer_and_costs_only_that_one(path):
    await fill(path)
    path.write_bytes(damaged := path.read_bytes().replace(b"<42><42>", b"<42><43>"))
    async with SQLiteJournal(path, read_only=True) as journal:
        with pytest.raises(JournalError, match="checksum"):
            await journal.get("42")
    async with SQLiteJournal(path) as journal:
        assert await answers(journal) == {n: text for n, text in ANSWERS.items() if n != 42}
        assert (await journal.get("42")).entry.status is Status.ERROR
        assert (await journal.note("job"), journal.salvage.done) == ("kept", 99)
    assert Path(journal.salvage.copy).read_bytes() == damaged
    async with SQLiteJournal(path) as journal:
        assert journal.salvage is None
    assert {file.stat().st_mode for file in path.parent.iterdir()} == {path.stat().st_mode}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_flipped_bit_anywhere_costs_at_most_a_page_of_answers(path):
    await fill(path)
    sound, chance = path.read_bytes(), random.Random(1)
    version = range(60, 64)  # which then reads as a newer release's
    places = [*chance.sample(range(100), 20), *chance.sample(range(3400, 4096), 10)]
    places += [page + chance.choice([0, 0, 3, 4, 8, 9, 4090]) for page in range(4096, len(sound), 4096)]
    places += chance.sample(range(len(sound)), 20)
    for place in set(places) - set(version):
        damaged = bytearray(sound)
        damaged[place] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        async with SQLiteJournal(path) as journal:
            found = await answers(journal)
        assert found.items() <= ANSWERS.items() and len(found) >= 90, place


async def test_a_file_that_was_cut_short_keeps_what_is_left(path):
    await fill(path)
    path.write_bytes(path.read_bytes()[:-10_000])
    async with SQLiteJournal(path) as journal:
        found = await answers(journal)
    assert found.items() <= ANSWERS.items() and 70 < len(found) < 100


async def test_text_after_a_gap_in_the_log_is_not_spliced_on(path):
    python(
        """
async def main():
    async with SQLiteJournal(sys.argv[1]) as journal:
        await journal.claim([Claim("a", 1)])
        for word in ("one ", "two ", "three"):
            await journal.write([Entry("a", [Text(word)], Status.STREAMING, 1, 1)])
        os._exit(0)
anyio.run(main)
""",
        path,
    )
    change(path, "UPDATE log SET entries = x'0000' WHERE cursor = 2")
    async with SQLiteJournal(path) as journal:
        assert (await text_of(journal, "a"), bool(journal.salvage)) == ("one ", True)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_no_number_of_cancellations_leaves_a_descriptor_open(path):
    async def use():
        async with SQLiteJournal(path) as journal:
            await journal.claim([Claim("a", None)])
            opened.set()
            await anyio.sleep_forever()

    for delay in (None, 0, 0.0003, 0.001, 0.003):
        opened = asyncio.Event()
        task = asyncio.create_task(use())
        await (opened.wait() if delay is None else asyncio.sleep(delay))
        while task.cancel():
            await asyncio.sleep(0)
        assert [fd for fd in Path("/proc/self/fd").iterdir() if path.parent in fd.resolve().parents] == []


async def test_a_new_claim_is_stored_with_its_first_write(path):
    async with SQLiteJournal(path) as journal:
        for id in "ab":
            journal.claim_new(Claim(id, {"n": 1}))
        await journal.write([entry("a", Text("one"))])
    async with SQLiteJournal(path) as journal:
        assert ((await journal.get("a")).request, await journal.get("b")) == ({"n": 1}, None)
        assert await journal.claim([Claim("a", {"n": 1})]) == [entry("a", Text("one"))]


async def test_paths_that_cannot_hold_a_journal(tmp_path):
    for path, options, message in [
        (tmp_path, {}, "ordinary file"),
        (tmp_path / "no" / "folder", {}, "No such file"),
        (tmp_path / "absent", {"read_only": True}, "there is no journal"),
    ]:
        with pytest.raises(JournalError, match=message):
            await SQLiteJournal(path, **options).__aenter__()
    assert not list(tmp_path.iterdir())


async def test_a_full_disk_loses_nothing_and_writing_goes_on_once_there_is_room(path):
    async with SQLiteJournal(path) as journal:
        await journal.claim([Claim("a", None)])
        await journal.write([entry("a", Text("kept"))])
        await journal._writer(lambda tables: tables._execute("PRAGMA max_page_count = 1").fetchall())
        with pytest.raises(JournalError, match="the disk is full"):
            await journal.write([entry("a", Text("x" * 100_000), Done(), status=Status.DONE)])
        assert (await journal.get("a")).entry == entry("a", Text("kept"))
        await journal._writer(lambda tables: tables._execute("PRAGMA max_page_count = 9999").fetchall())
        await journal.write([entry("a", Reasoning("r"), ToolCallReady("c", "f", {}), Text(" on"))])
    async with SQLiteJournal(path) as journal:
        assert await text_of(journal, "a") == "kept on"


async def test_a_write_in_progress_is_not_seen_and_holds_up_no_reader(path, monkeypatch):
    begun, may_end, commit = anyio.Event(), anyio.Event(), Tables.commit

    def slow_commit(tables, changes):
        anyio.from_thread.run_sync(begun.set)
        anyio.from_thread.run(may_end.wait)
        commit(tables, changes)

    async with SQLiteJournal(path) as journal, anyio.create_task_group() as group:
        await journal.claim([Claim("a", None)])
        await journal.write([entry("a", Text("one"))])
        monkeypatch.setattr(Tables, "commit", slow_commit)
        group.start_soon(journal.write, [entry("a", Text(" two"))])
        await begun.wait()
        assert (await text_of(journal, "a"), (await journal.counts())[Status.STREAMING]) == ("one", 1)
        may_end.set()


async def test_a_listing_can_start_from_the_newest_and_search_the_ids(path):
    async def ids(**options):
        return [each.id for each in await journal.list(**options)]

    async with SQLiteJournal(path) as journal:
        await journal.claim([Claim(id, None) for id in ("a1", "b%", "a2", "A3", "a4")])
        assert await ids(newest_first=True, limit=2) == ["a4", "A3"]
        assert await ids(newest_first=True, after="a4", containing="a") == ["a2", "a1"]
        assert await ids(containing="%", status=Status.PENDING) == ["b%"]
