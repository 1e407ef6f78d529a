"""`Client`, the vendor presets, and the libcurl transport under them."""

from .client import Client
from .presets import PRESETS, Preset
from .sse_client import SSEClient

__all__ = ["PRESETS", "Client", "Preset", "SSEClient"]
