"""JSON, from the wire, from an SDK's objects or from a user's values: plain, and always encodable."""

import copy
import json
from typing import Any, NoReturn

import msgspec

_IMMUTABLE = (str, int, float, bool, bytes, type(None))


def loads(text: bytes | bytearray | str) -> Any:
    """Parse JSON. Unlike msgspec alone, this lets half a surrogate pair through."""
    try:
        return msgspec.json.decode(text)
    except ValueError:
        text = text if isinstance(text, str) else text.decode(errors="replace")
        return json.loads(text, parse_constant=_refuse)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def encode(value: Any) -> bytes:
    """JSON for any value. What has no JSON form becomes its text, and half a surrogate pair is escaped."""
    try:
        return _encode(value)
    except (UnicodeEncodeError, TypeError):
        return _escaped(value).encode()


def dumps(value: Any) -> str:
    return encode(json_safe(value)).decode()


def json_safe(value: Any) -> Any:
    """A copy that any journal can store and any request can carry."""
    return encodable(json.loads(_escaped(value), parse_constant=str))


def _escaped(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value, enc_hook=_data_of, str_keys=True))


def _data_of(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, warnings=False)
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = msgspec.json.Encoder(enc_hook=_data_of).encode


def wire_form(value: Any) -> Any:
    """An SDK's object as the JSON that it was read from: the fields that were set, by their wire names."""
    return msgspec.to_builtins(value, enc_hook=_wire_fields)


def _wire_fields(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, exclude_unset=True, warnings=False)
    if isinstance(value, BaseException):
        return {"name": type(value).__name__, "message": str(value)}
    if hasattr(value, "__dict__"):
        return {name: field for name, field in vars(value).items() if not name.startswith("_")}
    raise TypeError(f"{type(value).__name__} has no JSON form")


def snapshot(value: Any) -> Any:
    """A copy that nothing the caller does later can change. It is `deepcopy`, quick for JSON data."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if kind is list:
        return [snapshot(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return kind(**snapshot(msgspec.structs.asdict(value)))
    return copy.deepcopy(value)


def encodable(value: Any) -> Any:
    """`value` with surrogate pairs joined, and U+FFFD for each orphan."""
    if isinstance(value, str):
        return (
            value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [encodable(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return type(value)(**encodable(msgspec.structs.asdict(value)))
    return value
