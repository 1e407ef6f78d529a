"""OpenAI Chat's content parts, in each other format's words."""

import mimetypes
import re
from typing import Any
from urllib.parse import urlsplit

from ..errors import ConfigError

Part = dict[str, Any]
OPENAI_MEDIA = ("image_url", "file", "input_audio")
_DATA_URL = re.compile(r"data:([^;,]++)[^,]*;base64,")


def _url(part: Part) -> str:
    if part["type"] == "input_audio":
        return f"data:audio/{part['input_audio']['format']};base64,{part['input_audio']['data']}"
    if part["type"] == "file":
        return str(part["file"]["file_data"])
    return str(part["image_url"]["url"] if isinstance(part["image_url"], dict) else part["image_url"])


def responses_part(part: Part, role: str) -> Part:
    match part["type"]:
        case "text":
            return {"type": "output_text" if role == "assistant" else "input_text", "text": part["text"]}
        case "image_url":
            detail = part["image_url"].get("detail") if isinstance(part["image_url"], dict) else None
            return {"type": "input_image", "image_url": _url(part), "detail": detail or "auto"}
        case "file":
            return {"type": "input_file", **part["file"]}
        case kind if kind.startswith(("input_", "output_")) or kind == "refusal":
            return part
    raise ConfigError(f"OpenAI Responses takes no {part['type']!r} part")


def anthropic_part(part: Part) -> Part:
    if part["type"] == "refusal":
        return {"type": "text", "text": part["refusal"]}
    if part["type"] not in OPENAI_MEDIA:
        return part
    if part["type"] == "input_audio":
        raise ConfigError("Anthropic takes no audio")
    url = _url(part)
    source = {"type": "url", "url": url}
    if inline := _DATA_URL.match(url):
        source = {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    rest = {key: part[key] for key in ("cache_control",) if key in part}
    return {"type": "image" if part["type"] == "image_url" else "document", "source": source, **rest}


def gemini_part(part: Part) -> Part:
    if part["type"] in ("text", "refusal"):
        return {"text": part[part["type"]]}
    if part["type"] not in OPENAI_MEDIA:
        raise ConfigError(f"Gemini takes no {part['type']!r} part")
    url = _url(part)
    if inline := _DATA_URL.match(url):
        return {"inlineData": {"mimeType": inline[1], "data": url[inline.end() :]}}
    media = mimetypes.guess_type(urlsplit(url).path)[0]
    return {"fileData": {"fileUri": url, **({"mimeType": media} if media else {})}}
