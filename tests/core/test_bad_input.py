import pytest
from tenacity import stop_after_attempt

from streamkit_engine import Reasoning, Rewind, StreamQueue, Text, Usage, resumable
from streamkit_engine.errors import ConfigError, SourceError
from tests.scripts import answer

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("chunk", [Text(None), Text(b"x"), Reasoning(None), Usage(None, 1), Rewind(None)])
async def test_a_chunk_of_the_wrong_shape_fails_only_its_stream(chunk):
    async with StreamQueue(on_flush=lambda updates: None) as queue:
        bad, good = queue.enqueue(answer("a", chunk, chunk, "b")), queue.enqueue(answer(1, "fine"))
    assert isinstance(bad.error, SourceError) and type(chunk).__name__ in str(bad.error)
    assert (bad.text, good.result().text) == ("a", "fine")


@pytest.mark.parametrize("priority", [None, "high", float("nan")])
async def test_a_refused_priority_leaves_nothing_in_the_queue(priority):
    async with StreamQueue() as queue:
        with pytest.raises(ConfigError, match="priority"):
            queue.enqueue(answer("a"), priority=priority)
        assert queue.streams == []


@pytest.mark.parametrize("option", [{"retry": 3}, {"retry": stop_after_attempt(3)}, {"timeouts": 30}])
def test_a_policy_of_the_wrong_kind_is_refused_before_it_is_needed(option):
    with pytest.raises(ConfigError, match=f"{next(iter(option))}="):
        resumable(answer("a"), **option)
