"""A client for code that is not async: scripts, threads and notebooks."""

from .client import SyncClient

__all__ = ["SyncClient"]
