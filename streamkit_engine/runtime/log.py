"""Structured events. Fields name streams, attempts and kinds of error: never a prompt, a text or a key."""

import logging
import sys

_logger = logging.getLogger("streamkit")


def log(level: int, event: str, **fields: object) -> None:
    # Importing structlog takes longer than the rest of the package, so wait until someone listens.
    configured = "structlog" in sys.modules and sys.modules["structlog"].is_configured()
    if not configured and not (_logger.isEnabledFor(level) and _logger.hasHandlers()):
        return
    import structlog

    if configured:
        logger = structlog.get_logger(_logger.name)
    else:  # left to itself, structlog would print to standard output
        renderer = structlog.processors.LogfmtRenderer(key_order=["event"])
        logger = structlog.wrap_logger(_logger, processors=[renderer])
    getattr(logger, logging.getLevelName(level).lower())(event, **fields)
