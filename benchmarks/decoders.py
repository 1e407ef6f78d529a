"""Events per CPU second of each decoder, beside its official SDK, on the same bytes.

Both get one event a read, from memory, so no socket is timed. The SDKs only parse: they do not
use the helpers that gather a message, which our decoders do.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from http.client import HTTPConnection
from typing import Any

import anthropic
import httpx
import httpx2
import openai
from google import genai

from streamkit_engine import adapters
from streamkit_engine.chunks import Done, Text
from streamkit_engine.testing import Simulator

TARGET = 8
MESSAGES: Any = [{"role": "user", "content": "Hello"}]
ASK: Any = {"model": "any", "stream": True}


def record(url: str, path: str, body: Any) -> list[bytes]:
    connection = HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", path, json.dumps(body))
    reply = connection.getresponse().read()
    connection.close()
    end = b"\r\n\r\n" if b"\r\n\r\n" in reply else b"\n\n"
    return [event + end for event in reply.split(end) if event]


def replaying(library: Any, events: list[bytes]) -> Any:
    headers = {"content-type": "text/event-stream"}
    return library.Client(
        transport=library.MockTransport(
            lambda _: library.Response(200, headers=headers, content=iter(events))
        )
    )


def ours(decoder_type: type[adapters.Decoder], events: list[bytes]) -> Iterable[str]:
    decoder = decoder_type()
    chunks = [chunk for event in events for chunk in decoder.feed(event)] + decoder.finish()
    if type(chunks[-1]) is not Done:
        raise SystemExit(f"{decoder_type.__name__} ended with {chunks[-1]}")
    return [chunk.delta for chunk in chunks if type(chunk) is Text]


Read = Callable[[], Iterable[str]]


def openai_chat(url: str, events: list[bytes]) -> Read:
    create = openai.OpenAI(
        base_url=url, api_key="none", http_client=replaying(httpx2, events)
    ).chat.completions.create
    return lambda: (e.choices[0].delta.content or "" for e in create(messages=MESSAGES, **ASK) if e.choices)


def openai_responses(url: str, events: list[bytes]) -> Read:
    create = openai.OpenAI(
        base_url=url, api_key="none", http_client=replaying(httpx2, events)
    ).responses.create
    return lambda: (e.delta for e in create(input="Hello", **ASK) if e.type == "response.output_text.delta")


def anthropic_messages(url: str, events: list[bytes]) -> Read:
    create = anthropic.Anthropic(
        base_url=url, api_key="none", http_client=replaying(httpx2, events)
    ).messages.create
    return lambda: (
        e.delta.text
        for e in create(messages=MESSAGES, max_tokens=9, **ASK)
        if e.type == "content_block_delta"
    )


def gemini(url: str, events: list[bytes]) -> Read:
    options: Any = {"base_url": url, "httpx_client": replaying(httpx, events)}
    client = genai.Client(vertexai=False, api_key="none", http_options=options)
    return lambda: (
        e.text or "" for e in client.models.generate_content_stream(model="any", contents="Hello")
    )


FORMATS = [
    (adapters.OpenAIDecoder, openai_chat, "/v1/chat/completions", {**ASK, "messages": MESSAGES}),
    (adapters.OpenAIResponsesDecoder, openai_responses, "/v1/responses", {**ASK, "input": "Hello"}),
    (
        adapters.AnthropicDecoder,
        anthropic_messages,
        "/v1/messages",
        {**ASK, "messages": MESSAGES, "max_tokens": 10**5},
    ),
    (
        adapters.GeminiDecoder,
        gemini,
        "/v1beta/models/any:streamGenerateContent?alt=sse",
        {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]},
    ),
]


def seconds(read: Read, answer: str) -> float:
    start = time.process_time()
    text = "".join(read())
    spent = time.process_time() - start
    if text != answer:
        raise SystemExit("a reader gave the wrong text")
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    tokens, rounds = (500, 3) if parser.parse_args().quick else (4000, 9)
    print(f"{'':24}{'µs/event':>10}{'SDK':>8}{'ratio':>8}{'target':>8}")
    with Simulator(tokens=tokens) as sim:
        answer = sim.answer("Hello")
        for decoder, sdk, path, body in FORMATS:
            events = record(sim.url, path, body)
            readers = partial(ours, decoder, events), sdk(sim.url, events)
            timings = [[seconds(read, answer) for read in readers] for _ in range(rounds)]
            mine, theirs = (
                statistics.median(each) / len(events) * 1e6 for each in zip(*timings, strict=True)
            )
            print(f"{decoder.__name__:24}{mine:10.2f}{theirs:8.1f}{theirs / mine:7.1f}x{TARGET:7}x")


if __name__ == "__main__":
    main()
