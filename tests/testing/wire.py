"""A plain client and SSE reader that share no code with the simulator or the engine."""

import json
import re
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/m:streamGenerateContent?alt=sse",
    "sse": "/sse",
}
PROVIDERS = ["chat", "responses", "anthropic", "gemini"]


def connect(sim, timeout=30):
    return closing(HTTPConnection(sim.url.removeprefix("http://"), timeout=timeout))


@contextmanager
def send(sim, path, body=None, headers=None):
    with connect(sim) as connection:
        data = None if body is None else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        with connection.getresponse() as response:
            yield response


def fetch(sim, path, body=None, headers=None):
    with send(sim, path, body, headers) as response:
        response.data = response.read()
        return response


def body_for(format, *texts, max_tokens=None, **extra):
    """A conversation that alternates between the user and the assistant."""
    turns = [("assistant" if index % 2 else "user", text) for index, text in enumerate(texts or ["hi"])]
    if format == "gemini":
        contents = [{"role": role.replace("assistant", "model"), "parts": [{"text": t}]} for role, t in turns]
        return {"contents": contents, "generationConfig": {"maxOutputTokens": max_tokens}, **extra}
    messages = [{"role": role, "content": text} for role, text in turns]
    body = {"model": "m", "stream": True, **extra}
    if format == "responses":
        return {"input": messages, "max_output_tokens": max_tokens, **body}
    return {
        "messages": messages,
        "max_tokens": max_tokens or (4096 if format == "anthropic" else None),
        **body,
    }


def ask(sim, *texts, format="chat", headers=None, **extra):
    return fetch(sim, PATHS[format], body_for(format, *texts, **extra), headers)


def events(data):
    """The JSON of each whole event."""
    found = []
    for block in re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", "replace")).split("\n\n")[:-1]:
        lines = [line[5:].removeprefix(" ") for line in block.split("\n") if line.startswith("data:")]
        if lines and lines != ["[DONE]"]:
            found.append(json.loads("\n".join(lines)))
    return found


def deltas(data):
    found = []
    for event in events(data):
        match event:
            case (
                {"choices": [{"delta": {"content": text}}]}
                | {"type": "response.output_text.delta", "delta": text}
                | {"delta": {"type": "text_delta", "text": text}}
                | {"candidates": [{"content": {"parts": [{"text": text}]}}]}
            ):
                found.append(text)
            case {"text": text} if "type" not in event:
                found.append(text)
    return [text for text in found if text]


def text(data):
    return "".join(deltas(data)).encode("utf-16", "surrogatepass").decode("utf-16")


def read_until(response, marker):
    data = b""
    while marker not in data:
        more = response.read1()
        assert more, data
        data += more
    return data


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
