"""`Client`, the vendor presets, and the libcurl transport under them."""

from .client import Client
from .preset import Preset
from .presets import PRESETS
from .sse_client import SSEClient

__all__ = ["PRESETS", "Client", "Preset", "SSEClient"]
