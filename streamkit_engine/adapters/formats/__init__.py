"""One package for each wire format: its decoder and finish reasons, its requests, and how it continues."""

from . import anthropic, gemini, openai_chat, openai_responses

FORMATS = {each.FORMAT.name: each.FORMAT for each in (openai_chat, openai_responses, anthropic, gemini)}
"""The formats that a `Client` can speak."""
