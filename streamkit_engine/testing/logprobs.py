"""Made-up log probabilities. They depend on the token alone, so every attempt agrees on them."""

import math
import zlib
from typing import Any

from .conversation import Refusal

_MOST_ALTERNATIVES = 20


def alternatives_wanted(asked: object, count: object) -> int | None:
    """How many alternatives each token is to have, or None if no logprobs were asked for."""
    if count is not None and (type(count) is not int or not 0 <= count <= _MOST_ALTERNATIVES):
        raise Refusal(400, f"The number of top logprobs must be from 0 to {_MOST_ALTERNATIVES}.")
    return (count or 0) if asked else None


def ranking(token: str, count: int) -> list[tuple[str, float]]:
    """The likeliest tokens, of which `token` is the first. Their probabilities add up to less than one."""
    likelihood = 0.5 + zlib.crc32(_utf8(token)) % 490 / 1000
    others = [(f"{token}{rank}", (1 - likelihood) / 2**rank) for rank in range(1, count)]
    return [(text, round(math.log(share), 6)) for text, share in [(token, likelihood), *others]]


def in_openai_form(token: str, count: int) -> dict[str, Any]:
    entries = [
        {"token": text, "logprob": logprob, "bytes": list(_utf8(text))}
        for text, logprob in ranking(token, count)
    ]
    return {**entries[0], "top_logprobs": entries[:count]}


def _utf8(token: str) -> bytes:
    return token.encode(errors="surrogatepass")
