"""Renderables for rich. They take plain values, need no engine, and show untrusted text as text."""

from .code import StreamingCodeBlock
from .escapes import inert
from .markdown import StreamingMarkdown
from .progress import RunProgress
from .status import StreamStatus

__all__ = ["RunProgress", "StreamStatus", "StreamingCodeBlock", "StreamingMarkdown", "inert"]
