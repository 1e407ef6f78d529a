"""Structured events. Fields name streams, attempts and kinds of error: never a prompt, a text or a key."""

import logging
import sys

_logger = logging.getLogger("streamkit")


def _is_configured() -> bool:
    return "structlog" in sys.modules and sys.modules["structlog"].is_configured()


def is_logged(level: int) -> bool:
    """Whether anyone listens. Until then structlog, which is slow to import, is not imported."""
    return (_logger.isEnabledFor(level) and _logger.hasHandlers()) or _is_configured()


def log(level: int, event: str, **fields: object) -> None:
    if not is_logged(level):
        return
    import structlog

    if _is_configured():
        logger = structlog.get_logger(_logger.name)
    else:  # left to itself, structlog would print to standard output
        renderer = structlog.processors.LogfmtRenderer(key_order=["event"])
        logger = structlog.wrap_logger(_logger, processors=[renderer])
    getattr(logger, logging.getLevelName(level).lower())(event, **fields)
