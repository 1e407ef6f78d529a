"""A real redis-server on a free loopback port."""

import os
import shutil

import pytest

from benchmarks.redis_server import PROGRAMS, RedisServer


@pytest.fixture
def redis_server(tmp_path):
    if not any(map(shutil.which, PROGRAMS)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("redis-server is not installed")
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url
