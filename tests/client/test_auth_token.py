"""ANTHROPIC_AUTH_TOKEN, which is often a gateway's, goes only where the environment points."""

import pytest

from streamkit_engine import Client, ConfigError, open_stream

pytestmark = pytest.mark.anyio
TOKEN = "made-up-token-0123456789"


@pytest.fixture
def gateway(simulator, monkeypatch):
    sim = simulator(tokens=2)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", sim.url)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", TOKEN)
    return sim


async def ask(**options):
    async with Client("anthropic:m", **options) as llm, open_stream(llm.source("Hi")) as stream:
        return await stream.wait()


async def credentials(sim, **options):
    (await ask(**options)).result()
    headers = sim.requests[-1].headers
    return headers.get("authorization"), headers.get("x-api-key")


async def test_the_token_is_a_bearer_at_the_environments_address(gateway):
    assert await credentials(gateway) == (f"Bearer {TOKEN}", None)
    assert await credentials(gateway, base_url=f"{gateway.url}/v1/") == (f"Bearer {TOKEN}", None)


async def test_any_other_credential_wins(gateway, monkeypatch):
    assert await credentials(gateway, api_key="") == (None, None)
    assert await credentials(gateway, headers={"X-Api-Key": "mine"}) == (None, "mine")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    assert await credentials(gateway) == (None, "key")


async def test_no_other_address_gets_it(gateway, simulator, monkeypatch):
    other = simulator(tokens=2)
    assert await credentials(other, base_url=other.url) == (None, None)
    with pytest.raises(ConfigError, match="needs a key"):
        Client("anthropic:m", base_url="https://other.invalid")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    assert await credentials(other, base_url=other.url) == (None, None)


async def test_an_error_does_not_repeat_it(gateway, simulator, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", simulator(api_key="another").url)
    error = str((await ask()).error)
    assert "Incorrect API key" in error and TOKEN not in error
