"""The files that a benchmark writes: anew after each level, so that a killed run has them too."""

import argparse
import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from ...bench.chart import chart
from ...bench.session import Session
from ...errors import ConfigError
from ...runtime.files import replacing
from ...runtime.json import encode
from ...terminal import inert
from .arguments import command_line


class Files:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._started = datetime.now(UTC).replace(microsecond=0)
        chosen = [(args.json, self._json), (args.records, _records), (args.chart, _chart)]
        self._contents: dict[str, Callable[[Sequence[Session]], bytes]] = {
            path: content for path, content in chosen if path
        }
        places = [path if path == "-" else os.path.realpath(path) for path, _ in chosen if path]
        places += [os.path.realpath(args.input)] if args.input not in (None, "-") else []
        if len(set(places)) < len(places):
            raise ConfigError("--input, --json, --records and --chart must name different files")

    @property
    def takes_stdout(self) -> bool:
        return "-" in self._contents

    def check(self) -> None:
        """Find out that a file cannot be written before any money is spent."""
        for path in self._contents.keys() - {"-"}:
            file = Path(path).resolve() if _is_ordinary(path) else Path(path)
            needed = [file] * file.exists() + [file.parent] * _is_ordinary(path)
            if file.is_dir() or not file.parent.is_dir():
                raise ConfigError(f"cannot write {path}: it is a folder, or its folder does not exist")
            if not all(os.access(each, os.W_OK) for each in needed):
                raise ConfigError(f"cannot write {path}: permission denied")

    def save(self, sessions: Sequence[Session], *, final: bool) -> None:
        """A pipe cannot be written again, so it waits for the end."""
        for path, content in self._contents.items():
            try:
                if _is_ordinary(path):
                    with replacing(Path(path)) as file:
                        file.write(content(sessions))
                elif final and path == "-":
                    sys.stdout.write(content(sessions).decode())
                elif final:
                    Path(path).write_bytes(content(sessions))
            except BrokenPipeError:
                raise
            except OSError as error:
                raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    def _json(self, sessions: Sequence[Session]) -> bytes:
        first, *others = (session.measurement for session in sessions)
        rows = sessions[0].workload.rows
        figures = {
            "version": 1,
            **asdict(first),
            "compared": others,
            "command": command_line(self._args),
            "seed": self._args.seed,
            "prompts_sha256": hashlib.sha256(encode([turns for turns, _ in rows])).hexdigest()
            if rows
            else None,
            "streamkit": version("streamkit-engine"),
            "started": self._started,
        }
        return msgspec.json.format(encode(figures)) + b"\n"


def _is_ordinary(path: str) -> bool:
    """It is a file that may be replaced, and not a pipe or a device."""
    if path == "-" or path.startswith("/dev/"):
        return False
    return os.path.isfile(path) or not os.path.exists(path)


def _records(sessions: Sequence[Session]) -> bytes:
    lines = []
    for session in sessions:
        measured = session.measurement
        for index, (level, records) in enumerate(zip(measured.levels, session.records, strict=True)):
            where = {
                "model": measured.model,
                "base_url": measured.base_url,
                "level": index,
                "load": level.load,
            }
            lines += [encode(where | asdict(record)) + b"\n" for record in records]
    return b"".join(lines)


def _chart(sessions: Sequence[Session]) -> bytes:
    measurements = [session.measurement for session in sessions]
    return chart(measurements, [inert(str(each)) for each in measurements]).encode(errors="replace")
