"""Heal a provider's own wire format, for clients that know nothing of us.

There is one relay, with two doors: `proxy/` is a server, and `clients.py` an HTTP client for SDKs.

    a door -- Call --> relay.py --> exchange.py, a route of the retry loop --> the transport
    a door <-- Caller <-- gate.py <-- splice.py, after a cut <-- watch.py <-------'
"""

from typing import TYPE_CHECKING

from ..runtime.lazy import lazy_names

if TYPE_CHECKING:
    from .clients import async_http_client, http_client

__all__ = ["async_http_client", "http_client"]
__getattr__ = lazy_names(__name__, {"clients": "async_http_client http_client"})
