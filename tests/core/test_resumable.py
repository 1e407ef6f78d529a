import itertools
import logging
import random

import anyio
import pytest
import structlog.testing
from tenacity import retry_if_exception_type, stop_after_attempt, stop_after_delay, wait_fixed

from streamkit_engine import (
    Done,
    Error,
    Reasoning,
    Retry,
    Rewind,
    StreamQueue,
    StreamState,
    Text,
    Timeouts,
    ToolCallDelta,
    ToolCallReady,
    ToolCallStart,
    Usage,
    resumable,
)
from streamkit_engine.adapters import from_openai
from streamkit_engine.errors import ProviderError, RateLimited, StreamTimeout
from streamkit_engine.resume.joins import Join, JoinKind
from streamkit_engine.resume.source import Sink
from streamkit_engine.runtime.slices import TimeSlices
from tests.adapters.support import chat, sse
from tests.scripts import answer, finished, in_turn, script, shown

pytestmark = pytest.mark.anyio
CUT = ConnectionResetError("cut")


def rewinds(stream):
    return [chunk.text for chunk in stream.seen if type(chunk) is Rewind]


@pytest.mark.parametrize(
    ("second", "rewound"),
    [
        (["one t", "wo three"], []),
        (["one ", "ten"], ["one t"]),
        (["one"], ["one"]),
        (["other"], ["o"]),
        ([], [""]),
    ],
)
async def test_a_restart_swallows_what_is_equal_and_rewinds_the_rest(second, rewound):
    stream = await finished(resumable(in_turn(script("one ", "two", CUT), answer(*second))))
    assert (stream.result().text, rewinds(stream), stream.attempts) == ("".join(second), rewound, 2)
    assert not any(type(chunk) is Error for chunk in stream.seen)


async def test_resume_gets_the_text_of_all_attempts():
    attempts = []

    def resume(attempt):
        attempts.append((attempt.number, attempt.text_so_far, attempt.error))
        return (script("b ", CUT) if attempt.number < 4 else answer("b "))()

    stream = await finished(resumable(in_turn(script(CUT), script("a ", CUT)), resume))
    assert attempts == [(3, "a ", CUT), (4, "a b ", CUT)]
    assert stream.result().text == "a b b "


async def test_unfinished_reasoning_and_tool_calls_never_carry_over():
    call = [ToolCallStart("1", "pay"), ToolCallDelta("1", '{"amount":125')]
    first = script(Reasoning("plan."), "text", Reasoning("half a th"), *call, CUT)
    stream = await finished(resumable(first, answer(ToolCallReady("2", "pay", {"amount": 12500}))))
    assert Rewind("text", "plan.") in stream.seen
    assert (stream.reasoning, [call.args for call in stream.tool_calls]) == ("plan.", [{"amount": 12500}])

    stream = await finished(resumable(in_turn(first, answer(Reasoning("anew"), "texture", "!"))))
    assert (stream.text, stream.reasoning, stream.tool_calls) == ("texture!", "anew", [])


async def test_a_rewind_inside_a_continuation_keeps_what_came_before():
    stream = await finished(resumable(script("kept ", CUT), answer("wrong", Rewind(""), "right")))
    assert stream.text == "kept right"


def split(chance, text):
    cuts = sorted(chance.sample(range(len(text) + 1), min(len(text), chance.randint(0, 6))))
    return [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)]) if a < b]


def joined(way, old, deltas):
    seen = [Text(old)]

    class Recording(Sink):
        def push(self, chunks):
            seen.extend(chunks)
            super().push(chunks)

    join = Join(Recording("x", StreamState(seen), TimeSlices()), way)
    for delta in deltas:
        join.push([Text(delta)])
    done = join.close(Done())
    return shown(seen), done


def test_every_join_gives_the_one_right_text_at_any_split():
    chance = random.Random(1)
    for _ in range(3000):
        old, new = ("".join(chance.choices("ab \n", k=chance.randint(0, 9))) for _ in range(2))
        old = "c" + old
        for way, sent, right in [
            (JoinKind.RESTART, "c" + new, "c" + new),
            (JoinKind.ECHO, old.rstrip() + new, old.rstrip() + new),
            (JoinKind.APPEND, new, old + new),
            (JoinKind.PREFILL, new, old.rstrip() + new),
            (JoinKind.UNCHECKED_PREFILL, new, old.rstrip() + new),
            (JoinKind.UNCHECKED_PREFILL, old.rstrip() + new, old.rstrip() + new),
        ]:
            assert joined(way, old, split(chance, sent))[0] == right, (way, old, sent)


@pytest.mark.parametrize(
    "reply", ["brown fox jumps", "The quick brown fox jumps", "jumps", " jumps", " fox jumps"]
)
def test_the_prompt_join_trims_the_overlap(reply):
    for seed in range(20):
        text, done = joined(JoinKind.PROMPT, "The quick brown fox ", split(random.Random(seed), reply))
        assert (text, done.stitched) == ("The quick brown fox jumps", True)


async def test_the_default_is_six_attempts_with_jittered_doubling():
    delays = []
    stream = await finished(
        resumable(script("same", CUT), on_retry=lambda attempt: delays.append(attempt.delay))
    )
    assert (stream.attempts, stream.error, stream.text) == (6, CUT, "same")
    assert all(0.25 * 2**n <= delay < 0.5 * 2**n for n, delay in enumerate(delays))


async def test_attempts_count_afresh_while_text_is_gained_up_to_a_cap():
    gaining = script("x", CUT)
    assert (await finished(resumable(gaining, gaining))).attempts == 50
    assert (await finished(resumable(gaining, script(CUT)))).attempts == 6
    assert (
        await finished(resumable(gaining, gaining, retry=Retry(stop=stop_after_attempt(3))))
    ).attempts == 3


@pytest.mark.parametrize(("asked", "waited"), [(7, 7), (3600, 60)])
async def test_retry_after_wins_within_a_cap(asked, waited):
    began = anyio.current_time()
    await finished(resumable(in_turn(script(RateLimited("slow", retry_after=asked)), answer())))
    assert waited <= anyio.current_time() - began <= waited * 1.06


async def test_tenacity_objects_follow_the_virtual_clock_and_share_no_state():
    retry = Retry(stop=stop_after_delay(9.5), wait=wait_fixed(2), retry=retry_if_exception_type(KeyError))
    async with StreamQueue() as queue:
        streams = [queue.enqueue(resumable(script(KeyError()), retry=retry)) for _ in range(10)]
    assert {(stream.status, stream.attempts) for stream in streams} == {("error", 6)}


@pytest.mark.parametrize(
    ("failure", "attempts"),
    [(TypeError(), 1), (FileNotFoundError(), 1), (Error("no", retryable=False), 1), (Error("busy"), 6)],
)
async def test_what_is_retried(failure, attempts):
    assert (await finished(resumable(script(failure)))).attempts == attempts


async def test_a_bug_in_on_retry_leaves_the_block():
    with pytest.raises(ZeroDivisionError):
        await finished(resumable(script(CUT), on_retry=lambda attempt: 1 / 0))


@pytest.mark.parametrize(
    ("steps", "code", "seconds"),
    [([1000], "first_chunk", 600), ([500, "x", 1000], "idle", 620), (["x", 100] * 20, "total", 900)],
)
async def test_timeouts(steps, code, seconds):
    began = anyio.current_time()
    source = resumable(answer(*steps), timeouts=Timeouts(total=900), retry=Retry(stop=stop_after_attempt(1)))
    error = (await finished(source)).error
    assert isinstance(error, StreamTimeout) and error.code == code
    late = 120 * 0.05 if code == "idle" else 0  # the idle deadline is moved rarely
    assert seconds - 0.01 <= anyio.current_time() - began <= seconds + late + 0.01


async def test_only_the_default_idle_limit_doubles():
    thinker = answer("x", 400, "y")
    assert (await finished(resumable(thinker))).result().attempts == 3
    assert (await finished(resumable(thinker, timeouts=Timeouts(idle=120)))).status == "error"


async def test_usage_adds_up_and_says_what_was_wasted_or_saved():
    reported, unreported = script("a", "b", Usage(10, 2), CUT), script("a", "b", "c", CUT)
    stream = await finished(resumable(in_turn(reported, unreported, answer("abcd", Usage(10, 4)))))
    assert stream.usage == Usage(20, 6, unreported_tokens=3, wasted_tokens=5)
    stream = await finished(resumable(unreported, answer("d", Usage(13, 1))))
    assert stream.usage == Usage(13, 1, unreported_tokens=3, saved_tokens=3)


async def test_a_fallback_rewinds_and_is_never_asked_to_continue_the_other_text():
    first = script("same start, ", ProviderError("no", retryable=False))
    second = resumable(in_turn(script(CUT), answer("same start, other end")), answer("spliced"))
    stream = await finished(resumable(first, fallback=[second]))
    assert (stream.result().text, rewinds(stream)) == ("same start, other end", [""])
    assert type((await finished(resumable(script(KeyError()), fallback=[answer()]))).error) is KeyError


@pytest.mark.parametrize(
    ("first", "second", "text", "seconds", "attempts"),
    [
        (answer(0.5, "a"), None, "a", 0.5, 1),
        (answer(0.5, "a", 5), None, "a", 5.5, 1),
        (answer(9, "a"), answer(0.5, "b"), "b", 1.5, 2),
        (answer(2, "a"), answer(9, "b"), "a", 2, 2),
        (answer(2, "a"), script(CUT), "a", 2, 2),
        (script(2, CUT), answer(2, "b"), "b", 3, 2),
    ],
)
async def test_hedging(first, second, text, seconds, attempts):
    began = anyio.current_time()
    stream = await finished(resumable(in_turn(first, second), hedge=1))
    assert (stream.result().text, stream.attempts) == (text, attempts)
    assert anyio.current_time() - began == pytest.approx(seconds, abs=0.05)


async def test_events_name_the_stream_and_hold_no_text(caplog, capsys):
    source = resumable(
        script("secret", ProviderError("secret", status=500)), retry=Retry(stop=stop_after_attempt(2))
    )
    with caplog.at_level(logging.DEBUG, "streamkit"):
        await finished(source, id="s")
    assert "event=stream.retry stream=s attempt=1" in caplog.text and "secret" not in caplog.text
    assert capsys.readouterr() == ("", "")
    with structlog.testing.capture_logs() as events:
        await finished(source, id="s")
    structlog.reset_defaults()
    assert [(event["event"], event["stream"], event["attempt"]) for event in events] == [
        ("stream.start", "s", 1),
        ("stream.retry", "s", 1),
        ("stream.error", "s", 2),
    ]


@pytest.mark.parametrize("first_pause", [0.7, 30])
async def test_text_that_follows_a_finish_reason_gets_the_idle_limit_again(first_pause):
    async def body():
        for text, pause in ("a", first_pause), ("b", 30), ("c", 0):
            yield sse(chat("stop", content=text))
            await anyio.sleep(pause)
        yield b"data: [DONE]\n\n"

    assert (await finished(resumable(lambda: from_openai(body())))).result().text == "abc"


@pytest.mark.parametrize(("blanks", "finishes"), [(5, True), (10**6, False)])
async def test_a_reply_that_drips_blank_text_is_given_up(blanks, finishes):
    async def body():
        yield sse(chat(content="a"))
        for _ in range(blanks):
            await anyio.sleep(1)
            yield sse(chat(content=" "))
        yield sse(chat("stop"))

    began = anyio.current_time()
    stream = await finished(resumable(lambda: from_openai(body())))
    assert ((stream.status == "done"), anyio.current_time() - began < 120) == (finishes, True)
