"""`streamkit doctor`: what an endpoint does, from three tiny requests."""

import argparse
import time

import anyio
from tenacity import stop_after_attempt

from ..chunks import Chunk, Reasoning, Text
from ..policies import Retry, Timeouts
from ..providers import PRESETS, Client
from ..queue import Stream, open_stream
from ..terminal import inert
from .options import add_model_arguments, make_client

_FEW_TOKENS = 16  # the least that OpenAI Responses accepts
_PREFILL = {
    "continues": "continues a trailing assistant message",
    "echoes": "repeats a trailing assistant message, then continues it",
    "unsupported": "refused or ignored",
    "unknown": "the probe failed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def main(args: argparse.Namespace) -> int:
    policy = {
        "retry": Retry(stop=stop_after_attempt(3)),
        "timeouts": Timeouts(total=120),
        "resume": "restart",
    }
    return anyio.run(_examine, make_client(args, args.model, **policy))


def _say(topic: str, finding: object) -> None:
    print(f"{topic:<22}{inert(str(finding))}", flush=True)


async def _examine(llm: Client) -> int:
    async with llm:
        _say("Model", llm.model)
        stream, arrivals = await _ask(llm, "Name five colours, in one short sentence.", 1024)
        if stream.error:
            _say("Failed", f"{type(stream.error).__name__}: {stream.error}")
            return 1
        _say(
            "Streaming",
            f"yes, in {len(arrivals)} deltas" if len(arrivals) > 1 else "no: it came in one piece",
        )
        if arrivals:
            _say("Time to first token", f"{arrivals[0] * 1000:,.0f} ms")
        if stream.attempts > 1:
            _say("Attempts needed", stream.attempts)
        _say("Finish reason", _finish_reason(stream))
        usage = stream.usage
        _say("Usage", f"{usage.input_tokens} in, {usage.output_tokens} out" if usage.raw else "not reported")

        stream, _ = await _ask(llm, "Write a long story about a lighthouse.", _FEW_TOKENS)
        _say("At the token limit", stream.error or _finish_reason(stream))

        prefill = await llm.probe_prefill()
        _say("Prefill", _PREFILL[prefill])
        _say("After a cut", _advice(llm.model.partition(":")[0], works=prefill in ("continues", "echoes")))
    return 0


async def _ask(llm: Client, prompt: str, max_tokens: int) -> tuple[Stream, list[float]]:
    began = time.perf_counter()
    arrivals = []

    def note(stream: Stream, chunk: Chunk) -> None:
        if isinstance(chunk, Text | Reasoning):
            arrivals.append(time.perf_counter() - began)

    async with open_stream(llm.source(prompt, max_tokens=max_tokens), on_chunk=note) as stream:
        return await stream.wait(), arrivals


def _finish_reason(stream: Stream) -> str:
    raw = stream.state.done and stream.state.done.raw_finish_reason
    return f"{stream.finish_reason} (sent as {raw!r})" if raw else "not reported"


def _advice(preset: str, *, works: bool) -> str:
    if not works:
        return "the answer is requested again"
    if PRESETS[preset].prefill:
        return "the answer is continued"
    return "the answer is requested again; --resume prefill would continue it"
