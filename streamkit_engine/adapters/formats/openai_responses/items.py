"""A response's output items, and which of them an event is about.

Neither key can be trusted alone. Some gateways change every id or give all items the same one, and others
leave `output_index` out or keep it at 0. So an item is found by both, then by its id, and last by its index.
"""

from typing import Any

from ....runtime.json import encodable
from ...calls import OpenCall
from ...values import as_text, unpack

Fields = dict[str, Any]

STREAMED_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
_CLIENT_CALLS = (*STREAMED_CALLS, "computer_call", "local_shell_call", "apply_patch_call")
_TEXT_PARTS = ("output_text", "reasoning_text", "summary_text", "refusal")


class Item:
    __slots__ = ("call", "done", "fields", "has_logprobs", "repeated", "texts")

    def __init__(self) -> None:
        self.fields: Fields = {}
        self.texts: dict[str, bytearray] = {}
        """What has been given out, by the type of its part."""
        self.call: OpenCall | None = None
        self.done = False
        self.repeated = False
        """It is a call that came a second time."""
        self.has_logprobs = False

    def may_be(self, kind: object) -> bool:
        return bool(self.fields.get("type", kind) == kind)

    def sent(self, part: str) -> str:
        return str(encodable(unpack(self.texts.get(part, bytearray()))))


class Items:
    """The items by their place in the output: their own index if it is free, or else after all the others."""

    __slots__ = ("_by_key", "_end", "_latest", "placed")

    def __init__(self) -> None:
        self.placed: dict[int, Item] = {}
        self._by_key: dict[object, Item] = {}  # the latest by id, by index, and by both
        self._latest: dict[str, Item] = {}  # by type
        self._end = 0

    def of_delta(self, id: str | None, index: int | None, kind: str) -> Item:
        """The item that a delta adds to, which is usually of the type `kind`."""
        return self._find(id, index, kind) or self._new(id, index, kind)

    def of_added(self, fields: Fields, index: int | None) -> Item:
        id = _id(fields)
        item = self._find(id, index, fields["type"])
        announced_again = (
            item
            and not item.done
            and item is self._by_key.get((id, index))
            and all(item.fields.get(key) == fields.get(key) for key in ("type", "call_id"))
        )
        if item and (announced_again or not item.fields):
            return self._name(item, id, index, fields["type"])
        return self._new(id, index, fields["type"])

    def of_done(self, fields: Fields, index: int | None) -> Item:
        item = self._of_call(fields) if caller_runs(fields) else None
        if item is None or item.done:
            item = self._find(_id(fields), index, fields["type"])
        if item and item.may_be(fields["type"]) and not (item.done and _gist(item.fields) != _gist(fields)):
            return item
        return self._new(_id(fields), index, fields["type"])

    def note_call(self, item: Item) -> None:
        if item.fields.get("call_id"):
            self._by_key.setdefault(("call", str(item.fields["call_id"])), item)

    def _find(self, id: str | None, index: int | None, kind: str) -> Item | None:
        known = self._by_key
        item = known.get((id, index)) or known.get(id) or known.get(index)
        if item is None and index is None:
            latest = self._latest.get(kind)
            return None if latest is None or latest.done else latest
        return item

    def _new(self, id: str | None, index: int | None, kind: str) -> Item:
        place = self._end if index is None or index in self.placed else index
        self._end = max(self._end, place + 1)
        self.placed[place] = Item()
        return self._name(self.placed[place], id, index, kind)

    def _name(self, item: Item, id: str | None, index: int | None, kind: str) -> Item:
        self._latest[kind] = item
        for key in id, index, (id, index):
            if key not in (None, (None, None)):
                self._by_key[key] = item
        return item

    def in_order(self) -> list[Item]:
        return [self.placed[place] for place in sorted(self.placed)]

    def _of_call(self, fields: Fields) -> Item | None:
        return self._by_key.get(("call", str(fields.get("call_id"))))

    def line_up_with(self, output: list[Fields]) -> bool:
        """Whether `output` holds what was streamed, in the same places."""
        for place, item in self.placed.items():
            if not 0 <= place < len(output) or not item.may_be(output[place].get("type")):
                return False
            text = encodable(texts_of(output[place]).get("output_text", ""))
            if not text.startswith(item.sent("output_text")):
                return False
        for place, fields in enumerate(output):
            if caller_runs(fields) and self._of_call(fields):
                call = self.placed[place].call if place in self.placed else None
                if call is None or fields["call_id"] not in (call.id, call.shared_id):
                    return False
        return True

    def pair_with(self, output: list[Fields]) -> list[tuple[Item, Fields]]:
        """Each entry of a response's final `output` that may add to what was streamed, with its item."""
        if [item.fields for item in self.in_order() if item.done] == output:
            return []
        if self.line_up_with(output):
            return [
                (self.placed.get(place) or self._new(None, place, fields["type"]), fields)
                for place, fields in enumerate(output)
            ]
        # Ids may have changed too, so an unknown entry is new only if nothing streamed could be it.
        calls = {_call_gist(item.fields) for item in self.placed.values() if item.call}
        calls_ended = all(item.done for item in self.placed.values() if item.call)
        has_text = any(item.texts.get("output_text") for item in self.placed.values())
        pairs = []
        for fields in output:
            is_call = caller_runs(fields)
            item = self._of_call(fields) if is_call else self._by_key.get(_id(fields))
            new_call = is_call and calls_ended and _call_gist(fields) not in calls
            if item and item.may_be(fields["type"]):
                pairs.append((item, fields))
            elif new_call or (fields["type"] == "message" and not has_text):
                pairs.append((self._new(None, None, fields["type"]), fields))
        return pairs


def _id(fields: Fields) -> str | None:
    return str(fields["id"]) if fields.get("id") else None


def _call_gist(fields: Fields) -> str:
    return repr([fields.get(key) for key in ("type", "name", "arguments", "input", "action", "operation")])


def _gist(fields: Fields) -> object:
    """What tells two finished items apart, whatever has been done to their ids."""
    return _call_gist(fields), fields.get("call_id"), texts_of(fields)


def caller_runs(fields: Fields) -> bool:
    if fields.get("type") == "shell_call":
        return (fields.get("environment") or {}).get("type") in (None, "local")
    return fields.get("type") in _CLIENT_CALLS or fields.get("execution") == "client"


def parts_of(fields: Fields) -> list[Fields]:
    if fields.get("type") not in ("message", "reasoning"):
        return []
    return [*(fields.get("summary") or ()), *(fields.get("content") or ())]


def texts_of(fields: Fields) -> dict[str, str]:
    """An item's texts, by the type of their parts."""
    texts: dict[str, list[str]] = {}
    for part in parts_of(fields):
        if part.get("type") in _TEXT_PARTS:
            text = part.get("refusal") if part.get("text") is None else part["text"]
            texts.setdefault(part["type"], []).append("" if text is None else as_text(text))
    return {kind: "".join(pieces) for kind, pieces in texts.items()}
