"""Logprobs spell the final text, whatever happened to it on the way."""

import itertools
import random

import anyio
import msgspec
import pytest
from tenacity import wait_none

from streamkit_engine import (
    Agent,
    Client,
    Done,
    Retry,
    Rewind,
    StreamQueue,
    StreamState,
    Text,
    resumable,
    tool,
)
from streamkit_engine.adapters import (
    GeminiDecoder,
    OpenAIDecoder,
    OpenAIResponsesDecoder,
    SSEDecoder,
    from_openai,
)
from streamkit_engine.chunks import Chunk, Logprob, Logprobs, TopLogprob, join_adjacent
from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.resume.joins import Join, JoinKind
from streamkit_engine.resume.source import Sink
from streamkit_engine.runtime.slices import TimeSlices
from tests.adapters.support import FORMATS, chat, decode, fold, gemini, replaying, run, sse
from tests.conftest import CAPTURES
from tests.scripts import finished


def entry(token, value=-1.0):
    if isinstance(token, bytes):
        return {"token": repr(token), "bytes": list(token), "logprob": value}
    return {"token": token, "logprob": value}


def scored(text, *tokens, value=-1.0, **delta):
    logprobs = {"content": [entry(token, value) for token in tokens or [text]]}
    return {"choices": [{"delta": {"content": text, **delta}, "logprobs": logprobs}]}


def spelt(state):
    return [each.token for each in state.logprobs or ()]


RIVAL = {"token": "Ho", "logprob": -2.5}
HI = {"token": "Hi", "logprob": -0.5, "top_logprobs": [RIVAL]}
MESSAGE = {"type": "message", "content": [{"type": "output_text", "text": "Hi", "logprobs": [HI]}]}
GEMINI = {
    "chosenCandidates": [{"token": "Hi", "logProbability": -0.5}],
    "topCandidates": [{"candidates": [{"token": "Ho", "logProbability": -2.5}]}],
}
OLDER = {"tokens": ["Hi"], "token_logprobs": [-0.5], "top_logprobs": [{"Ho": -2.5}]}
DELTA = {"type": "response.output_text.delta", "delta": "Hi"}
ITEM_DONE = {"type": "response.output_item.done", "item": MESSAGE}


@pytest.mark.parametrize(
    ("decoder", "events"),
    [
        (OpenAIDecoder, [{"choices": [{"delta": {"content": "Hi"}, "logprobs": {"content": [HI]}}]}]),
        (OpenAIDecoder, [{"choices": [{"message": {"content": "Hi"}, "logprobs": {"content": [HI]}}]}]),
        (OpenAIDecoder, [{"choices": [{"text": "Hi", "logprobs": OLDER}]}]),
        (OpenAIResponsesDecoder, [DELTA | {"logprobs": [HI]}, ITEM_DONE]),
        (OpenAIResponsesDecoder, [DELTA | {"logprobs": []}, ITEM_DONE]),
        (OpenAIResponsesDecoder, [ITEM_DONE]),
        (
            GeminiDecoder,
            [{"candidates": [{"content": {"parts": [{"text": "Hi"}]}, "logprobsResult": GEMINI}]}],
        ),
        (GeminiDecoder, [gemini("H"), gemini("i"), {"candidates": [{"logprobsResult": GEMINI}]}]),
    ],
)
def test_each_format(decoder, events):
    events = [*events, *FORMATS[decoder][1]]
    for pieces in ([sse(*events)], events):
        state = fold(decode(decoder(), pieces))
        assert (state.text, state.error) == ("Hi", None)
        assert state.logprobs == [Logprob("Hi", -0.5, [TopLogprob("Ho", -2.5)])]


@pytest.mark.parametrize("decoder", FORMATS)
def test_none_where_there_are_none(decoder):
    assert run(decoder(), FORMATS[decoder][0]("Hi"), *FORMATS[decoder][1]).logprobs is None


def test_a_recorded_stream():
    path = CAPTURES / "openai-responses/lmstudio-tool-call.sse"
    if not path.exists():
        pytest.skip(f"{CAPTURES} is absent")
    state = fold(decode(OpenAIResponsesDecoder(), [path.read_bytes()]))
    assert "".join(spelt(state)) == state.text
    assert spelt(state)[:2] == ["I", "'ll"]


@pytest.mark.parametrize(
    ("events", "tokens"),
    [
        ([scored("", b"\xc3"), scored("é", b"\xa9")], ["", "é"]),
        ([scored("aéb", "a", "\\xc3", "\\xa9", "b")], ["a", "", "é", "b"]),
        ([scored("He", "Hello"), scored("llo you", " you")], ["Hello", " you"]),
        ([scored("Hi", " Hi"), scored("!")], ["Hi", "!"]),
        ([scored("Hi"), scored("", "<|end|>")], ["Hi"]),
        ([scored("a b", "a", "<|x|>", " b")], ["a", " b"]),
        ([scored("", "hm", reasoning_content="hm"), scored("hm")], ["hm"]),
        ([scored("4", "2", "+2=", "4", "</think>", "4", reasoning_content="2+2=4")], ["4"]),
        ([scored("<"), scored("think>a</"), scored("think>\nb"), scored("c")], ["b", "c"]),
        ([scored("\n"), scored("<"), scored("b>")], ["\n", "<", "b>"]),
        ([scored("<")], ["<"]),
        ([scored("\ud83d", b"\xf0\x9f"), scored("\ude00", b"\x98\x80")], ["", "😀"]),
    ],
)
def test_tokens_that_differ_from_their_text(events, tokens):
    state = run(OpenAIDecoder(), *events, chat("stop"))
    assert (spelt(state), state.text) == (tokens, "".join(tokens))


def test_an_impossible_token_can_be_stored():
    assert run(OpenAIDecoder(), scored("a", value=None), chat("stop")).logprobs == [Logprob("a", -9999.0)]


def test_text_without_tokens_leaves_a_gap_that_rewinds_respect():
    state = StreamState(run(OpenAIDecoder(), scored("a"), chat(content="b"), scored("cd")).replay())
    for text, tokens in ("abcd", ["a", "cd"]), ("abc", ["a", "c"]), ("ab", ["a"]), ("xy", []):
        state.apply([Rewind(text)])
        assert spelt(state) == tokens


def test_our_own_events_carry_them():
    chunks = [Text("Hi"), Logprobs([Logprob("Hi", -0.5)]), Done()]
    assert decode(SSEDecoder(), [sse(*msgspec.to_builtins(chunks))]) == chunks


def pieces(chance, text):
    cuts = sorted(chance.sample(range(len(text) + 1), chance.randint(0, min(len(text), 5))))
    return [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)]) if a < b]


def stored(chunks):
    return msgspec.json.decode(msgspec.json.encode(join_adjacent(chunks)), type=list[Chunk])


class Watched(Sink):
    """With a live consumer beside it, which gets the chunks as JSON."""

    def __init__(self, chunks):
        super().__init__("x", StreamState(chunks), TimeSlices())
        self.live = StreamState(chunks)

    def push(self, chunks):
        super().push(chunks)
        self.live.apply(stored(chunks))


def test_they_spell_the_text_through_any_joins_and_crashes():
    chance = random.Random(5)
    kinds = [kind for kind in JoinKind if kind not in (JoinKind.REATTACH, JoinKind.CHECKPOINT)]
    for _ in range(1500):
        sink, attempts = Watched([]), chance.randint(1, 4)
        for number in range(1, attempts + 1):
            kind, old = chance.choice(kinds), sink.state.text
            repeated = chance.choice(["", old, old.rstrip(), old[: len(old) // 2], old[-5:]])
            text = repeated + "".join(chance.choices("aé \n", k=chance.randint(0, 6)))
            events = [
                scored(delta, *pieces(chance, delta.encode()), value=-number)
                for delta in pieces(chance, text)
            ]
            join, decoder = Join(sink, kind), OpenAIDecoder(think_tags=False)
            for event in events:
                join.push(decoder.feed(sse(event)))
            if number == attempts:
                join.close(Done())
            assert "".join(spelt(sink.state)) == sink.state.text
            assert sink.live.logprobs == sink.state.logprobs
            if chance.random() < 0.3:
                sink = Watched(stored(sink.state.replay()))
        if not kind.continues:  # the whole answer is the last attempt's, and so is each figure
            assert {each.logprob for each in sink.state.logprobs or ()} <= {-attempts}


@pytest.mark.anyio
async def test_a_journal_keeps_them_across_runs(tmp_path):
    reached = anyio.Event()

    async def first():
        yield sse(scored("one"), scored(" two"))
        reached.set()
        await anyio.sleep_forever()

    rest = [sse(scored(" three", value=-2), chat("stop"))]
    source = resumable(lambda: from_openai(first()), lambda attempt: from_openai(rest))
    async with SQLiteJournal(tmp_path / "j") as journal:
        with anyio.CancelScope() as scope:
            async with StreamQueue(journal=journal) as queue:
                queue.enqueue(source, id="a")
                await reached.wait()
                while not ((record := await journal.get("a")) and record.entry.chunks):
                    await anyio.sleep(0.01)
                scope.cancel()
    for _ in ("carried on", "read back"):
        async with SQLiteJournal(tmp_path / "j") as journal, StreamQueue(journal=journal) as queue:
            stream = queue.enqueue(source, id="a")
        assert stream.result().logprobs == [Logprob("one", -1), Logprob(" two", -1), Logprob(" three", -2)]
        rest.clear()


@pytest.mark.anyio
async def test_an_agents_steps_keep_theirs_when_a_later_one_is_retried():
    @tool
    def now() -> str:
        """The time."""
        return "noon"

    call = {"index": 0, "id": "c", "function": {"name": "now", "arguments": "{}"}}
    replies = [
        sse(scored("Wait"), chat(tool_calls=[call]), chat("tool_calls")),
        sse(scored("It"), scored(" was")),
        sse(scored("It"), scored(" is"), chat("stop")),
    ]
    with replaying(lambda request: replies.pop(0)) as (url, _):
        async with Client("vllm:m", base_url=url, retry=Retry(wait=wait_none())) as llm:
            result = (await finished(Agent(llm, tools=[now]).source("Time?"))).result()
    assert (result.text, spelt(result)) == ("Wait\n\nIt is", ["Wait", "It", " is"])
