from pathlib import Path

import pytest

CAPTURES = Path(__file__).parents[2] / "shared" / "captures"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
