import pytest

from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.server import create_app
from streamkit_engine.workers import LocalService, RedisService, Worker
from tests.server.stage import TOKEN, Puppets, served


@pytest.fixture
def anyio_backend():
    return "asyncio"  # as uvicorn is


@pytest.fixture(autouse=True)
def no_server_errors(caplog):
    yield
    assert [each for each in caplog.get_records("call") if each.levelname == "ERROR"] == []


@pytest.fixture
def puppets():
    return Puppets()


@pytest.fixture
def llm(puppets):
    return puppets


@pytest.fixture(params=["sqlite", "redis"])
def store_url(request, tmp_path):
    return request.getfixturevalue("redis_url") if request.param == "redis" else tmp_path / "streams.db"


@pytest.fixture
async def service(store_url, llm):
    if isinstance(store_url, str):
        async with RedisService(store_url) as service, Worker(store_url, llm):
            yield service
    else:
        async with SQLiteJournal(store_url) as store, LocalService(store, llm) as service:
            yield service


@pytest.fixture
async def site(service):
    async with served(create_app(service, token=TOKEN, max_body_bytes=100_000, keep_alive=0.2)) as site:
        yield site
