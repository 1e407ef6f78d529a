"""Real providers' streams: unchanged when nothing goes wrong, and right or an error when they are cut."""

import json
import random
import time
from functools import partial

import pytest

from streamkit_engine.policies.retry import NO_RETRY
from tests.conftest import CAPTURES
from tests.relay.support import PATHS, decoded, post, question, stream

FOLDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai-responses",
    "anthropic": "anthropic",
    "gemini": "gemini",
}
pytestmark = pytest.mark.skipif(not CAPTURES.is_dir(), reason="the recorded streams are not here")


def captures(folder):
    for path in sorted((CAPTURES / folder).glob("*.sse")):
        fails = bool(json.loads(path.with_suffix(".json").read_text())["error"])
        yield path.stem, path.read_bytes(), fails, {"n": 3} if path.stem.endswith("n3") else {}


def in_pieces(body, chance):
    ends = sorted(chance.sample(range(len(body)), min(3, len(body))))
    pieces = [body[start:end] for start, end in zip([0, *ends], [*ends, len(body)], strict=True)]
    return [each for piece in pieces for each in (piece, partial(time.sleep, 0.001))]


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_capture_passes_through_unchanged(proxy, scripted, http, folder):
    format, chance, provider = FOLDERS[folder], random.Random(0), scripted()
    url = proxy((format, provider.url), retry=NO_RETRY).url
    for name, body, fails, _ in captures(folder):
        for prefix, pieces in (
            ("", [body]),
            ("", in_pieces(body, chance)),
            ("/whole", in_pieces(body, chance)),
        ):
            provider.replies = [stream(*pieces)]
            got = post(http, url + prefix + PATHS[format], question(format), headers={"x-api-key": name})
            assert (got.status, got.broken) == (200, fails), name
            assert got.body.endswith(body[-100:]) if fails and prefix else got.body == body, name


def meaning(state):
    calls = [(call.name, call.args) for call in state.tool_calls]
    return state.text, state.reasoning, calls, state.done.finish_reason, state.sources


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_capture_that_is_cut_anywhere_and_comes_again_is_one_answer(proxy, scripted, http, folder):
    format, chance, provider = FOLDERS[folder], random.Random(1), scripted()
    url = proxy((format, provider.url), resume="restart").url
    for name, body, fails, params in captures(folder):
        for prefix in ("", "", "/whole") * (not fails):
            end = chance.randrange(len(body))
            provider.seen.clear()
            provider.replies = stream(body[:end], cut=chance.random() < 0.5), stream(body)
            asked = question(format, temperature=0, **params)
            got = post(http, url + prefix + PATHS[format], asked, headers={"x-api-key": f"{name}{end}"})
            if params and got.broken and not prefix:
                continue  # several choices that were shown cannot be restarted
            assert not got.broken, (name, end, got.body[-300:])
            assert meaning(decoded(format, got.body)) == meaning(decoded(format, body)), (name, end)
