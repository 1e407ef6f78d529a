"""The relay as a server on asyncio: where requests go, who may send them, and HTTP/1.1."""
