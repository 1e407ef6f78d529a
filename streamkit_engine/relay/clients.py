"""The relay as an HTTP client, for the openai and anthropic SDKs and whatever is built on them.

The relay runs in a thread of its own, which the first request starts and closing the client ends. So an async
client needs no `async with`, and works on any event loop, or on one after another.
"""

import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from ..errors import ConfigError
from ..policies import Retry, Timeouts
from ..providers.presets import PRESETS
from ..resume.route import make_policy
from ..runtime.loop import Loop
from .accounts import Settings
from .call import DELIVERIES, Call, Target, dialect_of, end_to_end
from .inbox import Inbox
from .relay import Relay

try:
    import httpx2
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "these clients need httpx2, which comes with the openai and anthropic SDKs"
    ) from None

Deliver = Literal["live", "whole"]
Resume = Literal["auto", "restart", "prefill", "prompt"]

# The first of each host, which is the vendor's main one.
_PRESET_AT = {each.host: name for name, each in reversed(PRESETS.items()) if not each.simulated}


def http_client(
    *,
    deliver: Deliver = "live",
    retry: Retry | None = None,
    timeouts: Timeouts | None = None,
    resume: Resume = "auto",
    preset: str | None = None,
    rpm: float | None = None,
    tpm: float | None = None,
) -> httpx2.Client:
    """An HTTP client that heals cut and stalled replies: `OpenAI(http_client=http_client())`.

    The SDK gets one coherent answer or an exception. Closing the SDK's client closes this one.

    Args:
        deliver: `live` passes tokens on as they come, and raises if a cut cannot be healed unseen. `whole`
            holds each reply until it is complete, and so can always start again.
        retry: When to try again, and how often.
        timeouts: How long to wait to connect, for the first token, between tokens, and in all.
        resume: How to go on after a cut. `auto` continues where that is sure to be right, and else restarts.
        preset: What kind of server it is, such as `vllm` or `llamacpp`, where the address does not tell. This
            lets its answers be continued.
        rpm: Requests a minute for each key and model, if you know the limit. Without it, the limit is found.
        tpm: Tokens a minute.
    """
    door = _Door(
        Settings(policy=make_policy(retry, timeouts), resume=resume, rpm=rpm, tpm=tpm), deliver, preset
    )
    return httpx2.Client(transport=door, timeout=None, follow_redirects=True)


def async_http_client(
    *,
    deliver: Deliver = "live",
    retry: Retry | None = None,
    timeouts: Timeouts | None = None,
    resume: Resume = "auto",
    preset: str | None = None,
    rpm: float | None = None,
    tpm: float | None = None,
) -> httpx2.AsyncClient:
    """`http_client` for async SDKs, with the same options: `AsyncOpenAI(http_client=async_http_client())`.

    It works on asyncio and trio.
    """
    door = _Door(
        Settings(policy=make_policy(retry, timeouts), resume=resume, rpm=rpm, tpm=tpm), deliver, preset
    )
    return httpx2.AsyncClient(transport=door, timeout=None, follow_redirects=True)


class _Door(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, settings: Settings, deliver: str, preset: str | None) -> None:
        if deliver not in DELIVERIES:
            raise ConfigError(f"deliver must be live or whole; got {deliver!r}")
        if preset is not None and preset not in PRESETS:
            raise ConfigError(f"preset must be one of {', '.join(PRESETS)}; got {preset!r}")
        self._settings, self._whole, self._preset = settings, deliver == "whole", preset
        self._lock = threading.Lock()
        self._running: tuple[Loop, Relay] | None = None

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        body = self._send(request, request.read())
        with body.translating():
            body.inbox.wait(body.patience)
            return body.response()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        body = self._send(request, await request.aread())
        with body.translating():
            await body.inbox.wait_async(body.patience)
            return body.response()

    def _send(self, request: httpx2.Request, content: bytes) -> "_Body":
        url = request.url
        if url.scheme not in ("http", "https"):
            raise httpx2.UnsupportedProtocol("the URL must begin with http:// or https://", request=request)
        headers = [
            (name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in request.headers.raw
        ]
        if any("\r" in name + value or "\n" in name + value for name, value in headers):
            raise httpx2.LocalProtocolError("a header, perhaps the key, holds a line break", request=request)
        address = url.netloc.decode()
        own_host = [("host", value) for name, value in headers if name == "host" and value != address]
        target = Target(str(url), end_to_end(headers) + own_host)
        preset = self._preset or _PRESET_AT.get(
            f"{url.scheme}://{address.replace('localhost:', '127.0.0.1:')}"
        )
        patience = request.extensions.get("timeout", {}).get("read")
        call = Call(
            request.method,
            content,
            dialect_of(request.method, url.path),
            preset,
            [target],
            self._whole,
            patience,
        )
        loop, relay = self._start()
        inbox = Inbox(loop.soon)
        running = loop.start(partial(_relay_into, relay, call, inbox))
        running.future.add_done_callback(lambda _: inbox.close(whole=False))  # in case the loop closes first
        return _Body(self, inbox, request, patience)

    def _start(self) -> tuple[Loop, Relay]:
        with self._lock:
            if self._running is None or self._running[0].is_inherited:
                relay = Relay(self._settings)
                self._running = Loop(relay), relay
                weakref.finalize(self, self._running[0].close)
            return self._running

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].close()

    async def aclose(self) -> None:
        self.close()  # it only cancels, which takes less time than a worker thread would to start


async def _relay_into(relay: Relay, call: Call, inbox: Inbox) -> None:
    await relay.handle(call, inbox.caller())


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, door: _Door, inbox: Inbox, request: httpx2.Request, patience: float | None) -> None:
        self.inbox, self.patience = inbox, patience
        self._door, self._request = door, request  # a reply may outlive every other use of its client

    def response(self) -> httpx2.Response:
        if self.inbox.head is None:
            raise EOFError
        status, headers = self.inbox.head
        raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
        return httpx2.Response(status, headers=raw, stream=self)

    @contextmanager
    def translating(self) -> Iterator[None]:
        """Failures become httpx2's own, which the SDKs know."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise httpx2.ReadTimeout("no reply came in time", request=self._request) from None
            if isinstance(error, EOFError):
                raise httpx2.RemoteProtocolError("the reply broke off", request=self._request) from None
            raise

    def __iter__(self) -> Iterator[bytes]:
        with self.translating():
            while True:
                self.inbox.wait(self.patience)
                data = self.inbox.take()
                if data is None:
                    return
                yield data

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self.translating():
            while True:
                await self.inbox.wait_async(self.patience)
                data = self.inbox.take()
                if data is None:
                    return
                yield data

    def close(self) -> None:
        self.inbox.leave()

    async def aclose(self) -> None:
        self.inbox.leave()

    __del__ = close
