import pytest

from streamkit_engine.workers import RedisService


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def service(redis_url):
    async with RedisService(redis_url) as service:
        yield service
