"""Fuzz the decoders: none may raise or break the rules for chunks, and the split must not matter.

pip install atheris
python -m fuzz.decoders -max_total_time=60
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["streamkit_engine.adapters"]):
    from streamkit_engine.adapters import GeminiDecoder, OpenAIDecoder, OpenAIResponsesDecoder, SSEDecoder
    from streamkit_engine.chunks import Error
    from tests.adapters import test_calls, test_checkpoints, test_content, test_logprobs
    from tests.adapters.support import FORMATS, chat, comparable, decode, fold, sse
    from tests.conftest import CAPTURES

DECODERS = [*FORMATS, partial(SSEDecoder, done_on_close=True)]
LONGEST = 4096


def check(data: bytes) -> None:
    """The first byte chooses the decoder, and the second the size of a read."""
    if len(data) < 2:
        return
    decoder, size, body = DECODERS[data[0] % len(DECODERS)], data[1] + 1, data[2:]
    whole = decode(decoder(), [body])
    pieces = decode(decoder(), [body[at : at + size] for at in range(0, len(body), size)])
    if type(whole[-1]) is Error:  # its message may quote more or less of the body
        assert type(pieces.pop()) is type(whole.pop())
    assert comparable(whole) == comparable(pieces)
    state = fold(whole)
    state.message()
    assert fold(state.replay()).logprobs == state.logprobs
    text = iter(state.text)
    assert all(character in text for entry in state.logprobs or () for character in entry.token)


def quirks() -> list[tuple[type, list[object]]]:
    """What no recorded stream has."""
    scored, resumable = test_logprobs.scored, test_checkpoints.event
    found = [
        (each, [*write(0, "x", "{}"), *write(1, "x", '{"a":1}')])
        for each, write in test_calls.WRITERS.items()
    ]
    found += [(each, test_content.reply(each, "<think>a", "</think>b", 7)) for each in FORMATS]
    counting = [test_calls.under(index, chat(content="a")) for index in range(3)]
    return [
        *found,
        (OpenAIDecoder, [scored("<think>a</think>b"), scored("aé", "a", b"\xc3", b"\xa9")]),
        (OpenAIDecoder, [*counting, chat(**test_content.block("a", signature="s"))]),
        (
            OpenAIResponsesDecoder,
            [test_logprobs.DELTA | {"logprobs": [test_logprobs.HI]}, test_logprobs.ITEM_DONE],
        ),
        (GeminiDecoder, [resumable({"text": "Hi"}, token="t", logprobsResult=test_logprobs.GEMINI)]),
    ]


def seeds() -> list[bytes]:
    found = [bytes([n, 9]) + sse(delta("a\ud83d"), *end) for n, (delta, end) in enumerate(FORMATS.values())]
    found += [bytes([DECODERS.index(each), 9]) + sse(*events, *FORMATS[each][1]) for each, events in quirks()]
    for number, folder in enumerate(("openai-chat", "openai-responses", "anthropic", "gemini", "ai-sdk-*")):
        for path in CAPTURES.glob(f"{folder}/*"):
            if path.suffix != ".json":
                lines = [line for line in path.read_bytes().splitlines(keepends=True) if len(line) < 1000]
                for some in (lines[:12] + lines[-8:], lines[-20:]):
                    found += [bytes([n, 40]) + b"".join(some) for n in (number, len(FORMATS) - 1)]
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        limits = [f"-max_len={LONGEST}", "-timeout=5", "-rss_limit_mb=512"]
        atheris.Setup([sys.argv[0], corpus, *limits, *sys.argv[1:]], check)
        atheris.Fuzz()
