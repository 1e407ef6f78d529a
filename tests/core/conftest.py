"""These tests run on a virtual clock, on both back ends."""

import pytest
import trio.testing

from tests.core.clocks import ASYNCIO


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    if request.param == "asyncio":
        return ASYNCIO
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}
