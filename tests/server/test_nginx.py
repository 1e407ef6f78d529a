"""Behind a real nginx, which by default holds a response back until its buffer is full."""

import shutil
import subprocess

import anyio
import pytest

from benchmarks.redis_server import free_port
from streamkit_engine import Done, Text
from streamkit_engine.server import create_app
from tests.server.stage import BEARER, TOKEN, Site, need, served, until

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)]

# Only paths are set, and `gzip on` as Debian has it. /deaf shows that the test can tell when events are held.
CONFIG = """
daemon off; master_process off; pid nginx.pid;
events {}
http {
  access_log off; gzip on;
  client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  server {
    listen 127.0.0.1:PORT;
    location / { proxy_pass UPSTREAM; }
    location /deaf/ { proxy_pass UPSTREAM/; proxy_ignore_headers X-Accel-Buffering; }
  }
}
"""


@pytest.fixture
async def site(service):
    # The `server` extra's protocol. With httptools the reply is chunked, which nginx passes on in any case.
    async with served(create_app(service, token=TOKEN), http="h11") as site:
        yield site


@pytest.fixture
async def proxied(site, tmp_path):
    program = need(shutil.which("nginx") or shutil.which("/usr/sbin/nginx"), "nginx")
    port = free_port()
    (tmp_path / "nginx.conf").write_text(CONFIG.replace("PORT", str(port)).replace("UPSTREAM", site.url))
    with subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            await until(lambda: (tmp_path / "nginx.pid").exists() or nginx.poll())  # written once it listens
            assert nginx.poll() is None
            async with Site(
                base_url=f"http://127.0.0.1:{port}", headers=BEARER, trust_env=False, timeout=30
            ) as client:
                yield client
        finally:
            nginx.terminate()


async def test_each_event_passes_nginx_before_the_next_is_written(proxied, puppets):
    await proxied.submit("a")
    async with proxied.events("a") as events:
        for word in ("one", " two", " three"):
            await puppets["a"].say(Text(word))
            assert (await anext(events))[1] == Text(word)

    chat = {"id": "c", "messages": [{"role": "user", "parts": [{"type": "text", "text": "Hi"}]}]}
    async with proxied.stream("POST", "/v1/chat", json=chat) as response:
        assert response.headers["server"].startswith("nginx")
        lines = response.aiter_lines()
        for word in ("one", " two"):
            await puppets["Hi"].say(Text(word))
            while f'"delta":"{word}"' not in await anext(lines):
                pass

    with anyio.move_on_after(0.3):
        async with proxied.stream("GET", "/deaf/v1/streams/a/events") as response:
            await anext(response.aiter_bytes())
            pytest.fail("this nginx does not buffer, so the test shows nothing")
    await puppets["a"].say(Done())
    assert '"type":"done"' in (await proxied.get("/deaf/v1/streams/a/events")).text
