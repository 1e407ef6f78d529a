"""A conversation as each provider's request fields.

A dict in the provider's own shape passes through, and one in OpenAI Chat's shape is converted.
A `Message` is first written in Chat's shape, unless it has a `native` form for this provider.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..chunks import ToolResult
from ..errors import ConfigError
from ..messages import Message, ToolCall
from .media import Part, anthropic_part, gemini_part, responses_part
from .parsers import explaining, openai_calls, parts_of, role_of
from .values import dumps, plain, user_data

Conversation = Sequence[Message | dict[str, Any]]
_FOREIGN_PARTS = ("tool_use", "tool_result", "image", "input_text", "output_text", "input_image")
_RESULT_ITEMS = ("custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call", "computer_call")
# Gemini 3 refuses a call without a signature, and documents this one for calls made by another model.
_NO_SIGNATURE = "skip_thought_signature_validator"


def _convert(messages: Conversation, format: str, write: Callable[[Any], Iterator[Part]]) -> list[Part]:
    """`write` gets a dict, a `ToolResult`, or a `Message` whose `native` is in `format`."""
    written: list[Part] = []
    for number, message in enumerate(messages, 1):
        with explaining(f"message {number}"):
            if isinstance(message, Message):
                turns = _turns(message, format)
            else:
                turns = [message if isinstance(message, dict) else plain(message)]
                if not isinstance(turns[0], dict):
                    raise ConfigError(f"it is a {type(message).__name__}, not a Message or a dict")
            for turn in turns:
                written += write(turn)
    return written


def _turns(message: Message, format: str) -> list[Any]:
    native = message.native
    if message.role == "tool":
        if not message.tool_results:
            raise ConfigError("a tool message needs tool_results")
        if native is None:
            return list(message.tool_results)
        if native.format == "openai":
            return [{"role": "tool", "tool_call_id": message.tool_results[0].id, **native.content}]
        if native.format == format:
            return [Message("user", native=native)]
    if native and native.format == format != "openai":
        turn: Any = message
    elif native and native.format != "openai" and message.role != "assistant":
        raise ConfigError(f"it holds content that only {native.format} takes")
    else:
        turn = _chat_message(message)
    if message.role == "assistant":
        return [turn, *message.tool_results]
    return [*message.tool_results, *[turn] * bool(message.text or native or not message.tool_results)]


def _arguments(call: ToolCall) -> str:
    # Servers refuse a history with arguments that do not parse.
    return "{}" if call.args is None else dumps(call.args)


def _chat_message(message: Message) -> Part:
    extras = message.native.content if message.native and message.native.format == "openai" else {}
    written = {"role": message.role, "content": message.text, **extras}
    calls = []
    for call in message.tool_calls:
        if call.kind == "custom_tool_call":
            body: Part = {"type": "custom", "custom": {"name": call.name, "input": call.args or ""}}
        else:
            body = {"type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}
        if not call.server:
            calls.append({"id": call.id, **body, **extras.get("tool_calls", {}).get(call.id, {})})
    written.pop("tool_calls", None)
    return {**written, "content": written["content"] or None, "tool_calls": calls} if calls else written


def _output(result: ToolResult) -> str:
    if result.error is not None:
        return f"Error: {result.error}"
    return result.result if isinstance(result.result, str) else dumps(result.result)


def _chat_parts(message: Part) -> list[Part]:
    if "content" not in message and not (message.get("tool_calls") or message.get("function_call")):
        raise ConfigError("it has no content")
    return parts_of(message.get("content") or message.get("refusal"))


def _object_args(call: ToolCall) -> Any:
    return call.args if isinstance(call.args, dict) else {} if call.args is None else {"input": call.args}


def to_openai(messages: Conversation) -> dict[str, Any]:
    """The `messages` of a Chat Completions request."""

    def write(turn: Any) -> Iterator[Part]:
        if isinstance(turn, ToolResult):
            turn = {"role": "tool", "tool_call_id": turn.id, "content": _output(turn)}
        if turn["role"] == "model" or "parts" in turn:
            raise ConfigError("it has parts, where OpenAI takes content")
        for part in turn["content"] if isinstance(turn.get("content"), list) else ():
            if part.get("type") in _FOREIGN_PARTS and (part["type"] != "image" or "source" in part):
                raise ConfigError(f"OpenAI Chat takes no {part['type']!r} part")
        yield turn

    return {"messages": _convert(messages, "openai", write)}


def to_openai_responses(messages: Conversation) -> dict[str, Any]:
    """The `input` of a Responses request."""
    kinds: dict[str, str] = {}

    def result(id: str, output: Any, whole: Any = None) -> Part:
        kind = kinds.get(id)
        if kind == "tool_search_call":
            return {"type": "tool_search_output", "call_id": id, "execution": "client", "tools": whole or []}
        item = {"type": f"{kind if kind in _RESULT_ITEMS else 'function_call'}_output", "call_id": id}
        if kind == "apply_patch_call":
            item["status"] = "failed" if output.startswith("Error: ") else "completed"
        return {**item, "output": whole if whole and kind in ("shell_call", "computer_call") else output}

    def items(turn: Any) -> Iterator[Part]:
        if isinstance(turn, ToolResult):
            yield result(turn.id, _output(turn), turn.result)
        elif isinstance(turn, Message) and turn.native:
            yield from turn.native.content
        elif "type" in turn:
            yield turn
        else:
            role, content = role_of(turn), turn.get("content")
            parts = [responses_part(part, role) for part in _chat_parts(turn)]
            content = content if isinstance(content, str) else parts
            if role == "tool":
                yield result(turn["tool_call_id"], content)
                return
            calls = openai_calls(turn)
            if content or not calls:
                yield {**{key: turn[key] for key in ("role", "phase") if key in turn}, "content": content}
            for call in calls:
                body = {"input": call.args} if call.kind else {"arguments": _arguments(call)}
                yield {"type": call.kind or "function_call", "call_id": call.id, "name": call.name, **body}

    def write(turn: Any) -> Iterator[Part]:
        for item in items(turn):
            if "call_id" in item:
                kinds.setdefault(item["call_id"], item["type"])
            yield item

    return {"input": _convert(messages, "openai-responses", write)}


def _join_results(turns: list[Part], field: str, is_result: Callable[[Part], bool]) -> list[Part]:
    """The results of parallel calls must share one turn."""
    joined: list[Part] = []
    results: list[Part] | None = None
    for turn in turns:
        parts = turn[field]
        if not (isinstance(parts, list) and parts and all(map(is_result, parts))):
            results = None
            joined.append(turn)
        elif results is None:
            joined.append({**turn, field: (results := list(parts))})
        else:
            results += parts
    return joined


def _is_blank(content: str | list[Part]) -> bool:
    return all(part.get("type") == "text" and not str(part.get("text")).strip() for part in parts_of(content))


def to_anthropic(messages: Conversation) -> dict[str, Any]:
    """The `messages` of a Messages request, and its `system` if there is one."""
    system: list[Part] = []

    def write(turn: Any) -> Iterator[Part]:
        if isinstance(turn, ToolResult):
            block: Part = {"type": "tool_result", "tool_use_id": turn.id, "content": _output(turn)}
            if turn.error is not None:
                block.update(content=turn.error, is_error=True)
            yield {"role": "user", "content": [block]}
        elif isinstance(turn, Message) and turn.native:
            yield {"role": turn.role, "content": turn.native.content}
        else:
            role, blocks = role_of(turn), [anthropic_part(part) for part in _chat_parts(turn)]
            calls = [
                {"type": "tool_use", "id": call.id, "name": call.name, "input": _object_args(call)}
                for call in openai_calls(turn)
            ]
            if calls:
                blocks = [block for block in blocks if not _is_blank([block])]
            content = (
                turn["content"] if isinstance(turn.get("content"), str) and not calls else blocks + calls
            )
            if role == "system":
                system.extend(blocks)
            elif role == "tool":
                block = {"type": "tool_result", "tool_use_id": turn["tool_call_id"], "content": content}
                yield {"role": "user", "content": [block]}
            else:
                yield {"role": role, "content": content}

    # The API refuses an empty turn, and joins the user's turns on either side of one that is left out.
    turns = [
        turn
        for turn in _convert(messages, "anthropic", write)
        if not (turn["role"] == "assistant" and _is_blank(turn["content"]))
    ]
    fields = {"messages": _join_results(turns, "content", lambda block: block["type"] == "tool_result")}
    if len(system) == 1 and system[0].keys() == {"type", "text"}:
        return {"system": system[0]["text"], **fields}
    return {"system": system, **fields} if system else fields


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

    def content(turn: Any) -> Part:
        if isinstance(turn, ToolResult):
            return result(
                turn.id, {"output": user_data(turn.result)} if turn.error is None else {"error": turn.error}
            )
        if isinstance(turn, Message) and turn.native:
            return {"role": "model" if turn.role == "assistant" else turn.role, "parts": turn.native.content}
        if "parts" in turn:
            return dict(turn)
        role, parts = role_of(turn), [gemini_part(part) for part in _chat_parts(turn)]
        if role == "tool":
            if not all("text" in part for part in parts):
                raise ConfigError("Gemini takes only text as a tool's result")
            return result(turn["tool_call_id"], {"output": "".join(part["text"] for part in parts)})
        for number, call in enumerate(openai_calls(turn)):
            parts.append({"functionCall": {"id": call.id, "name": call.name, "args": _object_args(call)}})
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

    turns = _convert(messages, "gemini", write)
    fields = {"contents": _join_results(turns, "parts", lambda part: "functionResponse" in part)}
    return {"systemInstruction": {"parts": system}, **fields} if system else fields
