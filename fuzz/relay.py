"""Fuzz the relay's reading of streams, with a cut and a second attempt.

It never raises, the split does not matter, and the short way for tokens gives all that the long way gives.
It may give more, since it does not check the fields that it has no use for.

pip install atheris
python -m fuzz.relay -max_total_time=60
"""

import asyncio
import math
import sys
import tempfile
from pathlib import Path
from unittest import mock

import atheris

with atheris.instrument_imports(include=["streamkit_engine.relay", "streamkit_engine.adapters"]):
    from streamkit_engine.adapters.formats.dialect import Dialect
    from streamkit_engine.relay.call import DIALECTS, Caller
    from streamkit_engine.relay.gate import Gate
    from streamkit_engine.relay.splice import Splice
    from streamkit_engine.relay.watch import Watch
    from streamkit_engine.resume.attempt import LiveAttempt
    from streamkit_engine.resume.source import Sink
    from streamkit_engine.runtime.slices import TimeSlices
    from streamkit_engine.state import StreamState
    from tests.conftest import CAPTURES

FOLDERS = "openai-chat", "openai-responses", "anthropic", "gemini"
LONGEST = 4096
RUNNER = asyncio.Runner()


class Recorder(Caller):
    got = b""

    def write(self, data: bytes) -> None:
        self.got += data

    def begin(self, *head: object) -> None: ...
    def end(self) -> None: ...
    def abort(self) -> None: ...


def attempt(dialect: Dialect, gate: Gate, caller: Caller, body: bytes, size: int) -> bool:
    sink = Sink("fuzz", StreamState(), TimeSlices())
    live = LiveAttempt(sink, None, None, None, math.inf, lambda _: None, lambda *_: None)
    gate.take_held()
    splice = Splice(dialect, gate.transcript, {}, None) if gate.transcript.last else None
    watch = Watch(dialect, gate, live, splice, 1, None)
    for at in range(0, len(body), size):
        watch.shortcut(caller, watch.feed)(body[at : at + size])
    watch.finish(cleanly=True)
    return watch.is_whole


def relayed(dialect: Dialect, body: bytes, size: int, cut: int | None = None) -> tuple[bool, bytes]:
    caller = Recorder()
    gate = Gate(caller, dialect, whole=False)
    is_whole = attempt(dialect, gate, caller, body[:cut], size)
    gate.transcript.state()
    if cut is not None and not is_whole:
        gate.keep_alive("m")
        is_whole = attempt(dialect, gate, caller, body, size)
    return is_whole, caller.got.rstrip()


async def compare(data: bytes) -> None:
    dialect, size, body = DIALECTS[data[0] % len(DIALECTS)], data[1] + 1, data[3:]
    with mock.patch.object(dialect, "skimmer", lambda place: None):
        is_whole, expected = relayed(dialect, body, LONGEST)
    for each in size, LONGEST:
        is_also_whole, got = relayed(dialect, body, each)
        assert got.startswith(expected)
        if is_whole:
            assert is_also_whole and got == expected
    relayed(dialect, body, size, cut=len(body) * data[2] // 256)


def check(data: bytes) -> None:
    """The first three bytes choose the format, the size of a read, and the place of the cut."""
    if len(data) > 3:
        RUNNER.run(compare(data))


def seeds() -> list[bytes]:
    found = []
    for number, folder in enumerate(FOLDERS):
        for path in CAPTURES.glob(f"{folder}/*.sse"):
            lines = [line for line in path.read_bytes().splitlines(keepends=True) if len(line) < 1000]
            found.append(bytes([number, 40, 128]) + b"".join(lines[:18] + lines[18:][-6:]))
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        limits = [f"-max_len={LONGEST}", "-timeout=5", "-rss_limit_mb=512"]
        atheris.Setup([sys.argv[0], corpus, *limits, *sys.argv[1:]], check)
        atheris.Fuzz()
