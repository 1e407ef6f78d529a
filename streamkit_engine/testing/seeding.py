"""Chance that repeats: the same inputs give the same value in every process."""

import hashlib
import random


def digest(*parts: object) -> str:
    """64 hex digits, which are also valid base64."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def seeded(*parts: object) -> random.Random:
    return random.Random(int(digest(*parts), 16))
