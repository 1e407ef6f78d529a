"""Journals hold JSON. Whatever odd value one stream yields must not stop the write of all the others."""

import hashlib
import json
import secrets
from typing import Any, get_args

import msgspec

from ..chunks import Chunk, Usage
from ..errors import JournalError
from ..queue.journal import Entry
from ..runtime.json import encode as encode_any
from ..state import Status
from .folding import Snapshot

_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_decode_entries = msgspec.json.Decoder(list[Entry]).decode
_decode_snapshot = msgspec.json.Decoder(Snapshot).decode
_STANDS_FOR = "streamkit/fingerprint"
_CHUNKS = {kind.__struct_config__.tag: kind for kind in get_args(Chunk)}


def encode(value: Any) -> bytes:
    """An object with no JSON form, such as a tool may return, is stored as its `str()`."""
    try:
        return encode_any(value)
    except (TypeError, RecursionError) as error:
        raise JournalError(f"a journal holds only JSON data: {error}") from error


def decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)


def decode_entries(data: bytes) -> list[Entry]:
    try:
        return _decode_entries(data)
    except msgspec.DecodeError:
        return [_loose_entry(*fields) for fields in json.loads(data)]


def decode_snapshot(data: bytes) -> Snapshot:
    try:
        return _decode_snapshot(data)
    except msgspec.DecodeError:
        entry, cursor, spent = json.loads(data)
        totals = [(at, usage) for at, total in spent if type(usage := _loose_chunk(total)) is Usage]
        return Snapshot(_loose_entry(*entry), cursor, totals)


def _loose_entry(id: str, chunks: list[dict[str, Any]], status: str, *rest: Any) -> Entry:
    return Entry(id, [_loose_chunk(chunk) for chunk in chunks], Status(status), *rest)


def _loose_chunk(fields: dict[str, Any]) -> Any:
    """Chunks do not check their fields' types when they are made, so a stored one may have any."""
    try:
        return msgspec.convert(fields, Chunk)
    except msgspec.ValidationError:
        return _CHUNKS[fields.pop("type")](**fields)


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


_decode_by_value = msgspec.json.Decoder(float_hook=_number).decode


def _canonical(request: Any) -> bytes:
    try:
        return _encode_sorted(_decode_by_value(msgspec.json.encode(request)))
    except TypeError as error:
        raise JournalError(f"a stream's request must be JSON data: {error}") from error


def _digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=12).hexdigest()


def fingerprint(request: Any) -> str:
    """Equal for requests that mean the same: whatever the order of their keys, and with 1.0 for 1."""
    if type(request) is dict and len(request) == 1 and type(request.get(_STANDS_FOR)) is str:
        return str(request[_STANDS_FOR])
    try:
        return _digest(_canonical(request))
    except UnicodeEncodeError:  # a lone surrogate, which only the standard library will escape
        escaped = json.dumps(msgspec.to_builtins(request, enc_hook=str))
        return _digest(json.dumps(json.loads(escaped, parse_float=_number), sort_keys=True).encode())


def stand_in(asked: str) -> Any:
    """A request that has the fingerprint `asked`, to store in place of one whose text is not to be kept."""
    return {_STANDS_FOR: asked}


GAP = secrets.token_hex(16)
"""A text that no request has by chance."""


class Stencil:
    """A request with `GAP` as one of its texts. Half a surrogate pair raises `UnicodeEncodeError`."""

    def __init__(self, request: Any) -> None:
        self._before, self._after = _canonical(request).split(_encode_sorted(GAP))

    def fingerprint(self, text: str) -> str:
        """That of the request with `text` in the gap."""
        return _digest(self._before, _encode_sorted(text), self._after)
