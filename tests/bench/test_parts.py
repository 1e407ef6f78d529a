import itertools
import statistics
import time
from random import Random
from types import SimpleNamespace

import pytest

from streamkit_engine import Client
from streamkit_engine.bench.figures import Load, Targets
from streamkit_engine.bench.load import Schedule, run_level
from streamkit_engine.bench.readers import Readers
from streamkit_engine.bench.search import MOST_LEVELS, next_rate
from streamkit_engine.bench.session import Procedure, Session
from streamkit_engine.bench.stopwatch import Stopwatch
from streamkit_engine.bench.workload import Calibration, Length, Request, Workload
from streamkit_engine.errors import ConfigError


def test_poisson_arrivals_have_the_rate_and_exponential_gaps():
    offsets = list(Schedule(Load(rate=50), duration=200, poisson=Random(0)).offsets())
    gaps = [later - earlier for earlier, later in itertools.pairwise(offsets)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.05)
    assert 199 < offsets[-1] < 200
    assert list(Schedule(Load(rate=2), requests=9, duration=2).offsets()) == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize(
    ("text", "mean", "deviation"), [("7", 7, 0), ("1-100", 50.5, 29), ("500~50", 500, 50)]
)
def test_lengths(text, mean, deviation):
    chance = Random(0)
    drawn = [Length.parse(text).draw(chance) for _ in range(3000)]
    assert (statistics.mean(drawn), statistics.stdev(drawn)) == pytest.approx((mean, deviation), rel=0.05)
    assert str(Length.parse(text)) == text


@pytest.mark.parametrize("text", ["", "0", "-5", "9-3", "1.5", "1k", "99999999999", "5~9999999"])
def test_bad_lengths(text):
    with pytest.raises(ConfigError, match="LOW-HIGH"):
        Length.parse(text)


@pytest.mark.parametrize("share", [0, 1])
def test_no_two_prompts_are_equal(share):
    workload = Workload(0, input_tokens=Length(1, 40), shared_prefix=share)
    levels = [itertools.islice(workload.requests(label, Calibration()), 2000) for label in "ab"]
    assert len({request.turns for level in levels for request in level}) == 4000


def search(capacity):
    verdicts = {}
    while rate := next_rate(1, verdicts):
        assert rate not in verdicts
        verdicts[rate] = rate <= capacity
    return verdicts


@pytest.mark.parametrize("capacity", [0.13, 0.7, 1, 3.3, 100, 500])
def test_the_search_ends_within_five_percent(capacity):
    assert capacity / 1.05 <= max(rate for rate, good in search(capacity).items() if good) <= capacity


def test_the_search_gives_up():
    assert (list(search(0)), len(search(10**9))) == ([1, 0.5, 0.25, 0.125], MOST_LEVELS)


@pytest.mark.anyio
async def test_at_a_rate_the_wait_for_a_late_client_is_counted(simulator):
    def requests():
        time.sleep(0.3)  # every request falls due in the first 2 ms of this
        yield from itertools.repeat(Request("Hello", {}))

    load = Load(rate=1000)
    async with Client("vllm:m", base_url=simulator(tokens=2).url) as llm:
        level = await run_level(Readers(llm), Schedule(load, 3), requests(), Stopwatch(load, Targets(), 5))
    assert level.latency.p50 >= level.time_to_first_token.p50 >= 0.298


@pytest.mark.anyio
async def test_time_per_output_token_runs_from_the_first_token_to_the_last(simulator):
    llm = Client("vllm:m", base_url=simulator(tokens=5, tokens_per_second=50, first_token_delay=0.05).url)
    session = Session(Readers(llm), Workload(0), Procedure(loads=[Load(1)], requests=1))
    await session.run(lambda level: None)
    (level,) = session.measurement.levels
    assert level.time_per_output_token.mean == pytest.approx(level.time_between_tokens.mean)


def test_made_up_prompts_have_as_many_words_as_were_asked_for():
    requests = Workload(0, input_tokens=Length(5000, 5000)).requests("a", Calibration())
    words = next(requests).turns.removeprefix("Notes:").splitlines()[0].split()
    assert (len(words), set(map(len, words))) == (5000, {4})


@pytest.mark.parametrize(
    ("running", "closely", "usual_reply", "chosen"),
    [(255, 255, 9, "close"), (256, 63, 9, "close"), (256, 64, 1, "close"), (256, 64, 2, "batched")],
)
def test_replies_are_batched_only_where_that_costs_little_accuracy(running, closely, usual_reply, chosen):
    watch = SimpleNamespace(running=running, running_closely=closely, usual_reply=usual_reply)
    assert Readers("close", "batched").choose(Request("Hello", {}), watch) == chosen
