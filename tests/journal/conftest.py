import pytest

from streamkit_engine.journal import SQLiteJournal

# Each name needs a fixture `open_NAME`: a function that opens the same store anew on every call.
STORES = ["sqlite"]


@pytest.fixture
def open_sqlite(tmp_path):
    return lambda: SQLiteJournal(tmp_path / "job.journal")


@pytest.fixture(params=STORES)
def open_store(request, anyio_backend):
    return request.getfixturevalue(f"open_{request.param}")


@pytest.fixture
async def store(open_store):
    async with open_store() as store:
        yield store
