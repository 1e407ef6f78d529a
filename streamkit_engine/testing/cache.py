"""A prefix cache, as vLLM keeps one: whole blocks, each known by all that came before it."""

from collections import OrderedDict

from .answers import CHARACTERS_PER_TOKEN
from .conversation import Request

_BLOCK_TOKENS = 16
_BLOCK_LENGTH = _BLOCK_TOKENS * CHARACTERS_PER_TOKEN
_CAPACITY = 250_000  # blocks


class PrefixCache:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def read(self, request: Request) -> int:
        """How many leading tokens of the request were seen before. From now on, all of them have been."""
        text = "".join(f"{turn.role}:{turn.text}" for turn in request.messages)
        keys, key = [], hash(request.model)
        for end in range(_BLOCK_LENGTH, len(text) + 1, _BLOCK_LENGTH):
            key = hash((key, text[end - _BLOCK_LENGTH : end]))
            keys.append(key)
        known = sum(key in self._blocks for key in keys)
        for key in reversed(keys):  # so that a block is never forgotten before those that follow it
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > _CAPACITY:
            self._blocks.popitem(last=False)
        return known * _BLOCK_TOKENS
