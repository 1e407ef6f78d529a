"""Gemini's continuation tokens: one whole answer, however many requests and processes it takes."""

import random
from functools import partial

import msgspec
import pytest

from streamkit_engine import Source, StreamState, Text
from streamkit_engine.adapters import Checkpoint, GeminiDecoder
from streamkit_engine.errors import Unfinished
from streamkit_engine.resume.checkpoints import go_on_from_checkpoint, keep_checkpoint
from streamkit_engine.resume.joins import Join, JoinKind
from streamkit_engine.resume.loop import RetryLoop
from streamkit_engine.resume.route import Plan, Route, make_policy
from streamkit_engine.resume.source import Sink
from streamkit_engine.runtime.slices import TimeSlices
from tests.adapters.support import decode, fold, run, sse
from tests.scripts import finished


def event(*parts, reason=None, token=None, **more):
    candidate = {"content": {"parts": list(parts)}, "finishReason": reason, "continuationToken": token}
    return {"candidates": [candidate | more]}


def test_continuation_is_never_done_and_says_where_to_go_on():
    decoder = GeminiDecoder()
    thought = {"text": "hm", "thought": True}
    state = run(
        decoder,
        event(thought, {"text": "é"}, token="t1"),
        event({"text": "b"}, reason="CONTINUATION", token="t2"),
    )
    assert (state.text, state.error.kind, state.error.retryable) == ("éb", "Unfinished", False)
    assert decoder.checkpoint == Checkpoint("t2", 2, 2, [{"text": 2, "thought": True}, {"text": 2}])


@pytest.mark.parametrize("token", [None, "t"])
def test_continuation_without_a_new_token_is_a_failure(token):
    decoder = GeminiDecoder()
    decoder.go_on(Checkpoint("t"), "", "")
    error = run(decoder, event({"text": "a"}, reason="CONTINUATION", token=token)).error
    assert (error.kind, error.retryable, decoder.checkpoint) == ("ProviderError", False, None)


def test_a_reply_that_has_failed_is_not_continued():
    decoder = GeminiDecoder()
    assert run(decoder, event({"text": "a"}, token="t"), event(reason="MALFORMED_RESPONSE")).error.retryable
    assert decoder.checkpoint is None


def test_a_token_from_the_sdks_object_is_the_one_on_the_wire():
    types = pytest.importorskip("google.genai.types")
    decoder = GeminiDecoder()
    decoder.feed_event(types.GenerateContentResponse.model_validate(event({"text": "a"}, token="dG9rZW4=")))
    assert decoder.checkpoint.token == "dG9rZW4="


def some_turn(chance):
    """The events of a turn, each a list of parts with what else its candidate holds."""
    steps = []
    for number in range(chance.randint(1, 8)):
        word, kind = chance.choice(["a ", "é", "\n", "😀b"]), chance.randrange(6)
        if kind == 0:
            steps.append(([{"text": word, "thought": True}], {}))
        elif kind == 1:
            steps.append(([{"text": word, "thoughtSignature": f"s{number}"}], {}))
        elif kind == 2:
            more = {"partialArgs": [{"jsonPath": "$.to", "stringValue": word}], "willContinue": True}
            start = {"functionCall": {"id": f"c{number}", "name": "f", **more}, "thoughtSignature": "s"}
            steps += [([part], {}) for part in (start, {"functionCall": more}, {"functionCall": {}})]
        elif kind == 3:
            code = {"executableCode": {"id": f"x{number}", "code": "1"}}
            steps += [([code], {}), ([{"codeExecutionResult": {"output": "1"}}], {})]
        else:
            cited = {"groundingChunks": [{"web": {"uri": f"u{number}"}}]}
            chosen = {"chosenCandidates": [{"token": word, "logProbability": -number}]}
            steps.append(([{"text": word}], {"groundingMetadata": cited, "logprobsResult": chosen}))
    return steps


def test_any_cuts_and_crashes_give_the_uncut_turn():
    chance = random.Random(13)
    for _ in range(400):
        steps = some_turn(chance)
        whole = run(GeminiDecoder(), *(event(*parts, **more) for parts, more in steps), event(reason="STOP"))
        sink, done = Sink("x", StreamState(), TimeSlices()), None
        while done is None:
            decoder = GeminiDecoder()
            token = go_on_from_checkpoint(sink, "m", sink.state.text, decoder)
            join = Join(sink, JoinKind.CHECKPOINT if token else JoinKind.RESTART)
            start = int(token or 0)
            end = chance.randint(start, len(steps) + 1)
            events = [
                event(*parts, token=chance.choice([None, str(at + 1)]), **more)
                for at, (parts, more) in list(enumerate(steps))[start:end]
            ]
            if end > len(steps):
                *chunks, last = decode(decoder, [sse(*events, event(reason="STOP"))])
                join.push(chunks)
                done = join.close(last)
                break
            # What follows a checkpoint may be generated differently the next time.
            for each in [
                *events,
                *[event({"text": "lost"}, {"text": "too", "thought": True})] * chance.randint(0, 1),
            ]:
                if chunks := decoder.feed(sse(each)):
                    join.push(chunks)
                keep_checkpoint(sink, "m", decoder.checkpoint)
            if chance.random() < 0.5:  # a crash, after which there is only the journal's JSON
                memo = msgspec.json.decode(msgspec.json.encode(sink.memo))
                sink = Sink("x", StreamState(sink.state.replay()), TimeSlices())
                sink.memo = memo
        sink.finish(done)
        assert (sink.state.message(), sink.state.done) == (whole.message(), whole.done)
        assert (sink.state.tool_calls, sink.state.logprobs) == (whole.tool_calls, whole.logprobs)


def test_a_checkpoint_serves_only_its_own_model_and_reply():
    sink = Sink("x", fold([Text("ab")]), TimeSlices())
    keep_checkpoint(sink, "m", Checkpoint("t", 1, 0, [{"text": 1}]))
    assert go_on_from_checkpoint(sink, "other", "ab", GeminiDecoder()) is None
    assert go_on_from_checkpoint(sink, "m", "", GeminiDecoder()) is None
    assert go_on_from_checkpoint(sink, "m", "ab", GeminiDecoder()) == "t"
    Join(sink, JoinKind.RESTART).push([Text("xy")])
    assert go_on_from_checkpoint(sink, "m", "xy", GeminiDecoder()) is None


class Hops(Route, Source):
    """The least that a route must do, on replies that are given by the token that asks for them."""

    model, policy = "gemini:m", make_policy()

    def __init__(self, replies):
        self.replies, self.asked = replies, []

    async def run(self, sink):
        self.sink = sink
        await RetryLoop([self], sink).run()

    async def plan(self, attempt):
        decoder = GeminiDecoder()
        token = go_on_from_checkpoint(self.sink, self.model, attempt.text_so_far, decoder)
        self.asked.append(token)
        return Plan(JoinKind.CHECKPOINT if token else JoinKind.RESTART, partial(self.read, decoder, token))

    async def read(self, decoder, token, attempt):
        attempt.push_decoded(decoder, decoder.feed(sse(*self.replies[token])))
        keep_checkpoint(self.sink, self.model, decoder.checkpoint)
        attempt.push(decoder.finish())

    def recovers(self, plan, error):
        return isinstance(error, Unfinished)


@pytest.mark.anyio
async def test_a_stream_goes_on_after_a_cut_and_after_continuation():
    usage = {"usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": 1}}
    signed = {"text": "one ", "thoughtSignature": "s"}
    source = Hops(
        {
            None: [event(signed, token="t1"), event({"text": "ten"})],
            "t1": [event({"text": "two "}, reason="CONTINUATION", token="t2") | usage],
            "t2": [event({"text": "three"}, reason="STOP") | usage],
        }
    )
    result = (await finished(source)).result()
    assert (result.text, source.asked, result.usage.input_tokens) == ("one two three", [None, "t1", "t2"], 10)
    assert result.message.native.content == [signed, {"text": "two three"}]
