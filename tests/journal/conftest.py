import pytest

from streamkit_engine.journal import SQLiteJournal

# Each name needs a fixture `open_NAME`: a function that opens the same store anew on every call.
STORES = ["sqlite", "redis"]


@pytest.fixture
def open_sqlite(tmp_path):
    return lambda: SQLiteJournal(tmp_path / "job.journal")


@pytest.fixture
def open_redis(redis_url):
    from streamkit_engine.journal import RedisJournal

    return lambda: RedisJournal(redis_url)


def pytest_collection_modifyitems(items):
    """The Redis store is for asyncio only."""

    def redis_on_trio(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("open_store") == "redis" and params.get("anyio_backend") == "trio"

    items[:] = [item for item in items if not redis_on_trio(item)]


@pytest.fixture(params=STORES)
def open_store(request, anyio_backend):
    return request.getfixturevalue(f"open_{request.param}")


@pytest.fixture
async def store(open_store):
    async with open_store() as store:
        yield store
