"""The input of a job: a file in any of its formats, a frame or an iterable, read as checked rows."""

from .builder import Row
from .params import parse_params
from .reader import FORMATS, Rows, Summary

__all__ = ["FORMATS", "Row", "Rows", "Summary", "parse_params"]
