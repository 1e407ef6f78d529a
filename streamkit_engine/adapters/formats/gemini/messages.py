"""Messages as the contents of a Gemini request."""

import mimetypes
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from ....chunks import ToolResult
from ....errors import ConfigError
from ....messages import Message
from ....runtime.json import json_safe
from ..conversation import (
    DATA_URL,
    OPENAI_MEDIA,
    Conversation,
    Part,
    chat_parts,
    convert,
    join_results,
    media_url,
    object_args,
    openai_calls,
    result_parts,
    role_of,
)

# Gemini 3 refuses a call without a signature, and documents this one for calls made by another model.
_NO_SIGNATURE = "skip_thought_signature_validator"


def to_gemini(messages: Conversation) -> dict[str, Any]:
    """The `contents` of a generateContent request, and its `systemInstruction` if there is one."""
    system: list[Part] = []
    names: dict[str, str] = {}

    def result(id: str, response: Part) -> Part:
        if id not in names:
            raise ConfigError(f"no earlier message makes the tool call {id!r}")
        return {
            "role": "user",
            "parts": [{"functionResponse": {"id": id, "name": names[id], "response": response}}],
        }

    def result_of_parts(id: str, parts: list[Part]) -> Part:
        media = [part for part in parts if "text" not in part]
        if not all("inlineData" in part for part in media):
            raise ConfigError("Gemini takes only text and inline data as a tool's result")
        written = result(id, {"output": "".join(part.get("text", "") for part in parts)})
        written["parts"][0]["functionResponse"].update({"parts": media} if media else {})
        return written

    def content(turn: Any) -> Part:
        if isinstance(turn, ToolResult):
            shown = result_parts(turn)
            if shown:
                return result_of_parts(turn.id, [_part(part) for part in shown])
            return result(
                turn.id, {"output": json_safe(turn.result)} if turn.error is None else {"error": turn.error}
            )
        if isinstance(turn, Message) and turn.native:
            return {"role": "model" if turn.role == "assistant" else turn.role, "parts": turn.native.content}
        if "parts" in turn:
            return dict(turn)
        role, parts = role_of(turn), [_part(part) for part in chat_parts(turn)]
        if role == "tool":
            return result_of_parts(turn["tool_call_id"], parts)
        for number, call in enumerate(openai_calls(turn)):
            parts.append({"functionCall": {"id": call.id, "name": call.name, "args": object_args(call)}})
            google = (turn["tool_calls"][number].get("extra_content") or {}).get("google", {})
            if signature := google.get("thought_signature") or (number == 0 and _NO_SIGNATURE):
                parts[-1]["thoughtSignature"] = signature
        return {"role": "model" if role == "assistant" else role, "parts": parts or [{"text": ""}]}

    def write(turn: Any) -> Iterator[Part]:
        written = content(turn)
        for part in written["parts"]:
            if (call := part.get("functionCall")) and "id" in call:
                names[call["id"]] = call["name"]
        if written.get("role") == "system":
            system.extend(written["parts"])
        else:
            yield written

    turns = convert(messages, "gemini", write)
    fields = {"contents": join_results(turns, "parts", lambda part: "functionResponse" in part)}
    return {"systemInstruction": {"parts": system}, **fields} if system else fields


def _part(part: Part) -> Part:
    if part["type"] in ("text", "refusal"):
        return {"text": part[part["type"]]}
    if part["type"] not in OPENAI_MEDIA:
        raise ConfigError(f"Gemini takes no {part['type']!r} part")
    url = media_url(part)
    if inline := DATA_URL.match(url):
        return {"inlineData": {"mimeType": inline[1], "data": url[inline.end() :]}}
    media = mimetypes.guess_type(urlsplit(url).path)[0]
    return {"fileData": {"fileUri": url, **({"mimeType": media} if media else {})}}
