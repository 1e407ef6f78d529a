from pathlib import Path

import pytest

from tests.redis_server import redis_server, redis_url  # noqa: F401

CAPTURES = Path(__file__).parents[2] / "shared" / "captures"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
