"""The input of `streamkit run`: a file in any of its formats, read as checked rows."""

from .params import parse_params
from .row import Row
from .rows import FORMATS, Rows, Summary

__all__ = ["FORMATS", "Row", "Rows", "Summary", "parse_params"]
