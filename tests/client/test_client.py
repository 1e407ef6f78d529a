"""Addresses, keys, request bodies, TLS and proxies."""

import copy
import selectors
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from streamkit_engine import Client, ConfigError, Message, Rewind, SSEClient, StreamQueue
from streamkit_engine.adapters.failures import provider_error
from streamkit_engine.errors import AuthFailed, ConnectFailed, ProviderError
from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.providers.curl import poller
from streamkit_engine.providers.curl.poller import PortablePoller
from streamkit_engine.testing import Fault
from tests.client.asking import FORMATS, ask, client
from tests.client.test_transport import serving
from tests.scripts import finished

pytestmark = pytest.mark.anyio
KEY = "sk-test-0123456789abcdef"


@pytest.mark.parametrize(
    ("preset", "variable", "header", "suffixes", "path"),
    [
        ("openai", "OPENAI_API_KEY", "authorization", ["", "/", "/v1", "/v1/"], "/v1/chat/completions"),
        (
            "openai",
            "OPENAI_API_KEY",
            "authorization",
            ["/gateway/openai"],
            "/gateway/openai/chat/completions",
        ),
        ("openai-responses", "OPENAI_API_KEY", "authorization", ["", "/v1"], "/v1/responses"),
        (
            "azure",
            "AZURE_OPENAI_API_KEY",
            "api-key",
            ["", "/openai", "/openai/v1/"],
            "/openai/v1/chat/completions",
        ),
        ("anthropic", "ANTHROPIC_API_KEY", "x-api-key", ["", "/v1/"], "/v1/messages"),
        ("anthropic", "ANTHROPIC_API_KEY", "x-api-key", ["/proxy"], "/proxy/v1/messages"),
        (
            "gemini",
            "GEMINI_API_KEY",
            "x-goog-api-key",
            ["", "/v1beta"],
            "/v1beta/models/m:streamGenerateContent?alt=sse",
        ),
        (
            "openrouter",
            "OPENROUTER_API_KEY",
            "authorization",
            ["", "/api", "/api/v1"],
            "/api/v1/chat/completions",
        ),
        ("groq", "GROQ_API_KEY", "authorization", ["", "/openai/v1"], "/openai/v1/chat/completions"),
        ("deepseek", "DEEPSEEK_API_KEY", "authorization", [""], "/v1/chat/completions"),
        ("mistral", "MISTRAL_API_KEY", "authorization", ["", "/v1"], "/v1/chat/completions"),
        ("xai", "XAI_API_KEY", "authorization", ["/v1/chat/completions"], "/v1/chat/completions"),
        ("sglang", "SGLANG_API_KEY", "authorization", [""], "/v1/chat/completions"),
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK", "authorization", ["", "/v1"], "/v1/chat/completions"),
        ("ollama", "OLLAMA_API_KEY", "authorization", [""], "/v1/chat/completions"),
    ],
)
async def test_presets(simulator, monkeypatch, preset, variable, header, suffixes, path):
    sim = simulator(api_key=KEY)
    monkeypatch.setenv(variable, KEY + "\n")
    for suffix in suffixes:
        assert (await ask(sim, preset, base_url=sim.url + suffix)).result().text == sim.answer("hi")
        assert sim.requests[-1].path == path and sim.requests[-1].headers[header].endswith(KEY)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("anthropic:claude", {}, "set ANTHROPIC_API_KEY"),
        ("gpt-6.1-sol", {}, "preset:name"),
        ("azure:x", {"api_key": KEY}, "AZURE_OPENAI_ENDPOINT"),
        ("vllm:x", {"base_url": "file:///etc/hosts"}, "http:// or https://"),
        ("vllm:x", {"base_url": "localhost:8000"}, "http:// or https://"),
        ("vllm:x", {"api_key": f"{KEY}\r\nX-Other: 1"}, "one line"),
        ("vllm:x", {"resume": "maybe"}, "auto, restart"),
        ("vllm:x", {"rpm": 0}, "above 0"),
    ],
)
def test_bad_settings_are_named_before_any_request(model, options, message):
    with pytest.raises(ConfigError, match=message) as raised:
        Client(model, **options)
    assert KEY not in str(raised.value)


async def test_a_key_that_the_provider_quotes_is_redacted(simulator):
    stream = await ask(simulator(api_key="right"), api_key=KEY)
    assert isinstance(stream.error, AuthFailed)
    assert "[redacted]" in str(stream.error) and KEY not in repr(stream.error) + repr(stream.seen)


@pytest.mark.parametrize("scheme", ["Token", "bearer"])
async def test_a_quoted_key_is_redacted_whatever_its_scheme(scheme):
    headers = {"Authorization": f"{scheme} {KEY}"}

    def refuse(connection):
        connection.recv(65536)
        connection.sendall(b"HTTP/1.1 401 No\r\nconnection: close\r\n\r\nunknown key " + KEY.encode())

    with serving(refuse) as port:
        async with SSEClient(f"http://127.0.0.1:{port}", headers=headers) as gateway:
            stream = await finished(gateway.source())
    assert "unknown key [redacted]" in str(stream.error)


async def test_a_gateway_keeps_the_query_of_its_base_url(simulator):
    sim = simulator(api_key=KEY)
    async with SSEClient(f"{sim.url}/?key={KEY}") as gateway:
        stream = await finished(gateway.source("/sse?page=1", json={"prompt": "hi"}))
    assert stream.result().text == sim.answer("hi")
    assert "page=1" in sim.requests[0].path


async def test_a_quoted_key_from_the_query_of_a_path_is_redacted(simulator):
    async with SSEClient(simulator(api_key="right").url) as gateway:
        stream = await finished(gateway.source(f"/sse?key={KEY}", json={"prompt": "hi"}))
    assert "provided: [redacted]" in str(stream.error)


async def test_a_journal_tells_queries_apart_without_storing_their_key(simulator, tmp_path):
    sim = simulator(api_key=KEY)
    for page in 1, 1, 2:
        async with SSEClient(sim.url) as gateway, SQLiteJournal(tmp_path / "journal") as journal:
            source = gateway.source(f"/sse?key={KEY}&page={page}", json={"prompt": "hi"})
            assert (await finished(source, id="a", journal=journal)).result().text == sim.answer("hi")
            assert KEY not in repr((await journal.get("a")).request)
    assert len(sim.requests) == 2


async def test_redirects_stay_within_the_origin(simulator):
    other = simulator()
    sim = simulator(faults=[Fault("redirect", location=f"{other.url}/v1/messages"), "redirect"])
    assert other.url in str((await ask(sim, "anthropic", api_key=KEY)).error)
    assert other.requests == []
    assert (await ask(sim, "anthropic", api_key=KEY)).result().text == sim.answer("hi")


async def test_a_fallback_names_its_model_and_gets_only_its_own_key(simulator):
    first, second = simulator(faults=["eof", 400]), simulator(seed=1)
    stream = await ask(first, api_key=KEY, fallback=[client(second, "anthropic", api_key="other-key")])
    assert (stream.result().text, stream.result().model) == (second.answer("hi"), "anthropic:m")
    assert Rewind("") in stream.seen
    assert KEY not in repr(second.requests) and "other-key" not in repr(first.requests)


async def test_a_fallback_of_the_same_preset_shares_the_address(simulator):
    sim = simulator(models=["known"], api_key=KEY)
    assert (await ask(sim, api_key=KEY, fallback=["openai:known"])).result().model == "openai:known"


@pytest.mark.parametrize("preset", FORMATS)
async def test_common_parameters_are_translated_and_others_untouched(simulator, preset):
    sim = simulator()
    params = {"max_tokens": 7, "system": "Be brief.", "vendor_extra": {"z": 1, "a": None}}
    prompt = [{"role": "user", "content": "a"}, Message("assistant", "b"), {"role": "user", "content": "hi"}]
    given = copy.deepcopy((params, prompt))
    result = (await ask(sim, preset, params, prompt)).result()
    assert (result.finish_reason, result.usage.output_tokens) == ("length", 7)
    assert list(sim.requests[0].body["vendor_extra"].items()) == [("z", 1), ("a", None)]
    assert "Be brief." in str(sim.requests[0].body) and (params, prompt) == given


async def test_tls_is_verified(simulator, certificate, monkeypatch):
    sim = simulator(cert_file=certificate[1])
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    stream = await ask(sim)
    assert (type(stream.error), stream.attempts) == (ConnectFailed, 1) and "certificate" in str(stream.error)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    assert (await ask(sim, http2=True)).result().text == sim.answer("hi")


async def test_connections_are_reused(simulator):
    sim = simulator()
    async with client(sim) as llm, StreamQueue(4) as queue:
        for n in range(100):
            queue.enqueue(llm.source(str(n)))
    assert queue.statistics().done == 100 and sim.statistics().connections_made <= 8


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
async def test_proxy_variables(simulator, monkeypatch, variable):
    proxy, sim = simulator(), simulator()
    monkeypatch.setenv(variable, proxy.url)
    await ask(sim)
    assert proxy.requests[0].path.startswith(sim.url) and not sim.requests
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (await ask(sim)).status == "done" and sim.requests


async def test_nothing_listening_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        sim = type("Address", (), {"url": f"http://127.0.0.1:{unused.getsockname()[1]}"})
        assert str(unused.getsockname()[1]) in str((await ask(sim)).error)


async def test_limit_headers_prevent_refusals(simulator):
    sim = simulator(request_limit=20, limit_headers="openai")
    async with client(sim) as llm, StreamQueue(4) as queue:
        for n in range(40):
            queue.enqueue(llm.source(str(n)))
    assert queue.statistics().done == 40 and sim.statistics().refusals <= 3


async def test_the_simulated_model_needs_no_setup_and_a_closed_client_says_so(simulator, monkeypatch):
    proxy = simulator()
    monkeypatch.setenv("http_proxy", proxy.url)
    async with Client("sim:fast") as llm:
        assert llm.simulated and (await finished(llm.source("hi"))).result().text
    assert proxy.requests == []
    assert "async with Client" in str((await finished(llm.source("hi"))).error)


@pytest.mark.skipif(sys.platform == "win32", reason="sets a resource limit")
def test_streams_beyond_the_descriptor_limit_wait_their_turn(simulator):
    sim = simulator(tokens=5, tokens_per_second=50)
    code = f"""
import resource, anyio
from streamkit_engine import Client, StreamQueue
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
async def main():
    async with Client("vllm:m", base_url="{sim.url}") as llm, StreamQueue(None) as queue:
        streams = [queue.enqueue(llm.source("hi")) for _ in range(300)]
    print(sum(stream.result().attempts for stream in streams))
anyio.run(main)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "300\n"


NAMED = {"type": "function", "function": {"name": "pay"}}


@pytest.mark.parametrize(
    ("preset", "given", "sent"),
    [
        ("openai", NAMED, {"tool_choice": NAMED}),
        ("openai-responses", NAMED, {"tool_choice": {"type": "function", "name": "pay"}}),
        ("openai-responses", "required", {"tool_choice": "required"}),
        ("anthropic", NAMED, {"tool_choice": {"type": "tool", "name": "pay"}}),
        ("anthropic", "required", {"tool_choice": {"type": "any"}}),
        ("anthropic", {"type": "any"}, {"tool_choice": {"type": "any"}}),
        ("gemini", "none", {"toolConfig": {"functionCallingConfig": {"mode": "NONE"}}}),
        (
            "gemini",
            NAMED,
            {"toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["pay"]}}},
        ),
    ],
)
async def test_tool_choice_is_translated_with_the_tools(simulator, preset, given, sent):
    sim = simulator()
    await ask(sim, preset, {"tools": [NAMED], "tool_choice": given})
    assert {
        key: value for key, value in sim.requests[0].body.items() if key[:5] in ("tool_", "toolC")
    } == sent


@pytest.mark.parametrize(("preset", "name"), [("llamacpp", "messages"), ("openai-responses", "input")])
def test_a_parameter_cannot_replace_the_prompt(preset, name):
    with pytest.raises(ConfigError, match=name):
        Client(f"{preset}:m", base_url="http://127.0.0.1:1").source("hi", **{name: []})


def test_a_request_above_the_providers_whole_limit_is_not_waited_for():
    message = "Request too large for gpt-6.1-sol on tokens per min (TPM): Limit 30000, Requested 50000."
    error = provider_error({"error": {"message": message, "code": "rate_limit_exceeded"}}, 429)
    assert (type(error), error.retryable, error.fatal) == (ProviderError, False, False)


@pytest.mark.parametrize("waitable", [True, False])  # as on macOS, and on Windows
async def test_without_epoll(simulator, monkeypatch, waitable):
    monkeypatch.setattr("streamkit_engine.providers.curl.reader.Poller", PortablePoller)
    if not waitable:
        monkeypatch.setattr(poller, "selectors", SimpleNamespace(DefaultSelector=selectors.SelectSelector))
    sim = simulator(tokens=20, tokens_per_second=100, faults=["reset"])
    async with client(sim) as llm, StreamQueue(None) as queue:
        streams = {str(n): queue.enqueue(llm.source(str(n))) for n in range(120)}
    assert all(stream.result().text == sim.answer(prompt) for prompt, stream in streams.items())


async def test_anthropic_gets_a_schemas_bounds_in_words(simulator):
    sim, age = simulator(), {"type": "integer", "minimum": 0}
    schema = {"type": "object", "properties": {"maximum": age}}
    await ask(
        sim, "anthropic", {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    )
    sent = sim.requests[0].body["output_config"]["format"]["schema"]["properties"]
    assert sent == {"maximum": {"type": "integer", "description": "{'minimum': 0}"}}


async def test_a_parameter_of_the_wrong_shape_is_named(simulator):
    error = (await ask(simulator(), "gemini", {"generationConfig": 5, "max_tokens": 9})).error
    assert isinstance(error, ConfigError) and "generationConfig" in str(error)
