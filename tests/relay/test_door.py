"""The proxy as a server: what goes where, who may call, and HTTP."""

import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from streamkit_engine.errors import ConfigError
from streamkit_engine.relay.proxy.destinations import Destination, Destinations
from tests.relay.support import PATHS, chat, post, question, sse, stream, until

CHAT = PATHS["openai"]
HELLO = stream(sse(chat("Hi"), chat(finish="stop"), b"[DONE]"))
KEY = "sk-the-proxys-own-key"


def raw(running, *pieces):
    """All that comes back, until the proxy closes the connection."""
    with socket.create_connection(("127.0.0.1", running.port), timeout=30) as link:
        for piece in pieces:
            link.sendall(piece)
        return b"".join(iter(lambda: link.recv(65536), b""))


def test_the_request_goes_up_unchanged(scripted, proxy):
    provider, body = scripted(HELLO), b'{ "model":"m", "stream":true,\n"new":1e400, "messages":[] }'
    lines = [
        "x-api-key: k",
        "anthropic-beta: a",
        "anthropic-beta: b",
        "x-empty:",
        "x-name: Zo\xeb",
        "user-agent: u",
    ]
    head = "\r\n".join(
        [f"POST {CHAT}?beta=true&a=%20b HTTP/1.1", "host: localhost", "connection: close", *lines]
    )
    raw(
        proxy(("openai", provider.url)),
        f"{head}\r\ncontent-length: {len(body)}\r\n\r\n".encode("latin-1") + body,
    )
    [seen] = provider.seen
    assert (seen.line, seen.body) == (f"POST {CHAT}?beta=true&a=%20b HTTP/1.1", body)
    of_the_hop = "host", "accept-encoding", "content-length"
    assert [f"{name}: {value}".strip() for name, value in seen.headers if name not in of_the_hop] == lines


@pytest.mark.parametrize("method", ["GET", "POST", "DELETE", "PUT", "HEAD"])
def test_other_paths_pass_through_once(scripted, proxy, http, method):
    provider = scripted(stream(b"any\0bytes", head="201 Made\r\nx-id: 7"), stream(b"no", head="500 No"))
    url, content = proxy(("openai", provider.url)).url, b"\xff" if method[0] == "P" else None
    good, bad = (http.request(method, f"{url}/whole/v1/files?limit=1", content=content) for _ in range(2))
    assert (good.status_code, good.headers["x-id"], bad.status_code) == (201, "7", 500)
    assert (good.content, bad.content) == ((b"", b"") if method == "HEAD" else (b"any\0bytes", b"no"))
    assert [(each.line, each.body) for each in provider.seen] == [
        (f"{method} /v1/files?limit=1 HTTP/1.1", content or b"")
    ] * 2


def test_a_cut_reply_on_another_path_stays_cut(scripted, proxy, http):
    provider = scripted(stream(b"half", cut=True))
    got = post(http, proxy(("openai", provider.url)).url + "/v1/completions", {})
    assert (got.body, got.broken) == (b"half", True)


@pytest.mark.parametrize(
    ("preset", "base", "path", "expected"),
    [
        ("openai", "", "/v1/models", "/v1/models"),
        ("openai", "/gateway/team", CHAT, "/gateway/team/chat/completions"),
        ("openai", "", "/chat/completions", CHAT),
        ("openrouter", "", CHAT, f"/api{CHAT}"),
        ("groq", "", f"/openai{CHAT}", f"/openai{CHAT}"),
        (
            "azure",
            "?api-version=1",
            "/openai/deployments/d/chat/completions",
            "/openai/deployments/d/chat/completions?api-version=1",
        ),
        ("anthropic", "/claude", "/v1/messages/count_tokens", "/claude/v1/messages/count_tokens"),
        ("gemini", "", "/v1/models/m:countTokens", "/v1/models/m:countTokens"),
        ("gemini", "", "/upload/v1beta/files", "/upload/v1beta/files"),
        ("llamacpp", "", "/tokenize", "/tokenize"),
        ("openai", "", "//localhost/x", "//localhost/x"),
    ],
)
def test_where_a_path_goes(preset, base, path, expected):
    [upstream] = Destinations([Destination(preset, f"http://127.0.0.1:1{base}")], own_port=2).upstreams
    assert [each.url for each in upstream.targets(path, "", [], None)] == [f"http://127.0.0.1:1{expected}"]


def test_each_format_goes_to_the_preset_that_speaks_it(simulator, proxy, http):
    sims = {"openai": simulator(), "anthropic": simulator()}
    url = proxy(*((preset, sim.url) for preset, sim in sims.items())).url
    statuses = [post(http, url + path, question(format)).status for format, path in PATHS.items()]
    http.get(f"{url}/v1/models", headers={"anthropic-version": "1"})
    http.get(f"{url}/v1/models")
    assert statuses == [200, 200, 200, 404]
    assert [each.path for each in sims["openai"].requests] == [CHAT, "/v1/responses", "/v1/models"]
    assert [each.path for each in sims["anthropic"].requests] == ["/v1/messages", "/v1/models"]


def test_the_proxy_is_never_its_own_provider(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:4000/v1")
    assert Destinations([Destination("openai")], 4000).upstreams[0].addresses == ["https://api.openai.com/v1"]
    with pytest.raises(ConfigError, match="own address"):
        Destinations([Destination("vllm", "http://127.0.0.1:4000")], 4000)


def test_a_key_in_the_environment_is_not_used_unless_it_is_named(scripted, proxy, http, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider = scripted(stream(b"{}", head="503 No"), stream(b"{}", head="503 No"), HELLO)
    post(http, proxy(("openai", provider.url)).url + CHAT, question("openai"))
    assert len(provider.seen) > 3 and KEY not in repr(provider.seen)


@pytest.mark.parametrize(
    "given",
    [
        {"headers": {name: f"{scheme}secret"}}
        for name, scheme in [("authorization", "Bearer "), ("x-api-key", "")]
    ]
    + [{"params": {"key": "secret"}}, {"headers": {"x-streamkit-token": "secret", "api-key": "the callers"}}],
)
def test_the_token_buys_the_key_and_neither_gets_out(scripted, proxy, http, given):
    provider = scripted(stream(b'{"error": {"message": "Bad key %b"}}' % KEY.encode(), head="401 No"))
    url = proxy(("openai", provider.url, KEY), token="secret").url
    for path in CHAT, "/v1/embeddings", "/metrics":
        assert http.post(url + path, json={}, headers={"authorization": "Bearer wrong"}).status_code == 401
    assert not provider.seen and http.get(f"{url}/health").status_code == 200
    for path in CHAT, "/v1/embeddings":
        assert http.post(url + path, json={}, **given).json() == {"error": {"message": "Bad key [redacted]"}}
    assert [each.header("authorization") for each in provider.seen] == [f"Bearer {KEY}"] * 2
    assert "secret" not in repr(provider.seen) and "the callers" not in repr(provider.seen)


def test_with_a_token_and_no_key_the_callers_key_goes_on(scripted, proxy, http):
    provider = scripted(HELLO)
    url = proxy(("openai", provider.url), token="secret").url
    post(
        http,
        url + CHAT,
        question("openai"),
        headers={"x-streamkit-token": "secret", "authorization": "Bearer own"},
    )
    assert provider.seen[0].header("authorization") == "Bearer own" and "secret" not in repr(provider.seen)


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://localhost:3000"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site"},
        {"host": "page.test"},
        {"host": "0.0.0.0"},
    ],
)
def test_a_web_page_is_refused(scripted, proxy, http, headers):
    provider = scripted(HELLO)
    url = proxy(("openai", provider.url)).url
    for method, path in ("POST", CHAT), ("OPTIONS", CHAT), ("GET", "/v1/models"), ("GET", "/metrics"):
        assert http.request(method, url + path, headers=headers).status_code == 403
    assert not provider.seen


def test_a_caller_cannot_choose_the_host(scripted, proxy, http):
    other = scripted(HELLO)
    provider = scripted(stream(head=f"307 Moved\r\nlocation: {other.url}{CHAT}"))
    running, address = proxy(("openai", f"{provider.url}/team/v1")), other.url.removeprefix("http://")
    for line in (
        f"GET {other.url}/v1",
        f"CONNECT {address}",
        f"GET @{address}/",
        "GET /v1/../../x",
        "GET /v1/%2e%2E/x",
    ):
        assert raw(running, f"{line} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()).startswith(b"HTTP/1.1 4")
    assert not provider.seen
    got = post(http, running.url + CHAT, question("openai"), headers={"host": address})
    assert got.status == 502 and "location" not in got.headers
    assert not other.seen and provider.seen[0].header("host") != address


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"POST /v1/files HTTP/1.1\r\ncontent-length: 999999999999\r\n\r\n", 413),
        (b"GET /v1/models HTTP/1.1\r\nx: " + b"a" * 2**20, 431),
        (b"POST /v1/files HTTP/1.1\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n", 400),
        (b"GET /v1/responses HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n", 426),
    ],
    ids=range(5),
)
def test_a_bad_request_is_told_why(scripted, proxy, request_bytes, status):
    provider = scripted(HELLO)
    reply = raw(proxy(("openai", provider.url)), request_bytes)
    assert reply.startswith(b"HTTP/1.1 %d" % status) and b"streamkit proxy: " in reply and not provider.seen


def test_the_ways_that_clients_speak_http(scripted, proxy):
    provider = scripted(lambda seen: stream(b"<%b>" % seen.body))
    start = b"POST /v1/files HTTP/1.1\r\n"
    reply = raw(
        proxy(("openai", provider.url)),
        start + b"expect: 100-continue\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n",
        start + b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\ncontent-length: 2\r\n\r\ncd",
        b"POST /v1/files HTTP/1.0\r\ncontent-length: 2\r\n\r\nef",
    )
    assert reply.startswith(b"HTTP/1.1 100") and reply.endswith(b"close\r\n\r\n<ef>")
    assert reply.index(b"<ab>") < reply.index(b"<cd>")


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b'{"model": [], "stream": true, "messages": 1, "tools": [7], "n": "x"}']
)
@pytest.mark.parametrize("format", PATHS)
def test_a_body_that_makes_no_sense_is_the_providers_to_refuse(scripted, proxy, http, format, body):
    provider = scripted(stream(b"what?", head="400 No"))
    got = post(http, proxy(("sim", provider.url)).url + PATHS[format], body)
    assert (got.status, got.body, provider.seen[0].body) == (400, b"what?", body)


def test_metrics(simulator, proxy, http):
    running = proxy(("openai", simulator(faults=["eof", 503, None, "eof"]).url))
    for prefix in "/whole", "":
        post(http, running.url + prefix + CHAT, question("openai"))
    until(lambda: not running.tally.running)
    families = text_string_to_metric_families(http.get(f"{running.url}/metrics").text)
    values = {
        (each.name[16:], *each.labels.values()): each.value for family in families for each in family.samples
    }
    assert {name: value for name, value in values.items() if value} == {
        ("requests_total", "healed"): 1,
        ("requests_total", "failed"): 1,
        ("cuts_total", "healed"): 1,
        ("cuts_total", "failed"): 1,
        ("failed_attempts_total", "Truncated"): 2,
        ("failed_attempts_total", "HTTP 503"): 1,
    }
