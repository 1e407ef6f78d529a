"""Optional libraries, imported when they are first needed."""

from importlib import import_module
from typing import Any

from ..errors import ConfigError


def frames_library(module: str, needed_for: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        library = module.partition(".")[0]
        raise ConfigError(f"{needed_for} needs {library}: pip install 'streamkit-engine[frames]'") from None
