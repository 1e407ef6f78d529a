import os
from contextlib import ExitStack

import httpx2
import pytest

from tests.relay.support import Scripted, running_proxy


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("_BASE_URL", "_API_KEY", "_AUTH_TOKEN")) or name == "STREAMKIT_TOKEN":
            monkeypatch.delenv(name)


@pytest.fixture
def stack(caplog):
    with ExitStack() as running:
        yield running
    assert "relay.bug" not in "".join(each.getMessage() for each in caplog.get_records("call"))


@pytest.fixture
def proxy(stack):
    return lambda *to, **options: stack.enter_context(running_proxy(*to, **options))


@pytest.fixture
def scripted(stack):
    return lambda *replies: stack.enter_context(Scripted(*replies))


@pytest.fixture(scope="session")
def http():
    with httpx2.Client(trust_env=False, timeout=60) as client:
        yield client
