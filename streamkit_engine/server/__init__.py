"""Streams over HTTP, for readers that come, go and come back. It needs the `server` extra."""

from importlib.util import find_spec

from ..errors import ConfigError

if not (find_spec("starlette") and find_spec("uvicorn")):
    raise ConfigError("the HTTP server needs Starlette and uvicorn: pip install 'streamkit-engine[server]'")

from .access import Action, Allowed, Authorize
from .app import create_app

__all__ = ["Action", "Allowed", "Authorize", "create_app"]
