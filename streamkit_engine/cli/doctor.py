"""`streamkit doctor`: what an endpoint does, from a few tiny requests."""

import argparse
import time

import anyio
from tenacity import stop_after_attempt

from ..agents import Agent
from ..chunks import Chunk, Reasoning, Text
from ..errors import StreamkitError
from ..policies import Retry, Timeouts
from ..providers import Client
from ..providers.pool import pair_up
from ..providers.presets import preset_of
from ..queue import Stream, open_stream
from ..terminal import inert
from .options import add_model_arguments, make_client, members

_FEW_TOKENS = 16  # the least that OpenAI Responses accepts
_ENOUGH = 2048  # for a little thinking, and within the context of a small server
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 40}, "is_coastal": {"type": "boolean"}},
    "required": ["city", "is_coastal"],
    "additionalProperties": False,
}
_THINKING: dict[tuple[str, ...], str] = {
    ("during", "after"): "is continued after a cut, and so is the text that follows it",
    ("during",): "is continued after a cut in it, but starts again after a cut in the text",
    ("after",): "starts again after a cut in it, but is kept after a cut in the text",
}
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
    # Each member of a pool may be set up differently.
    clients = [
        make_client(args, args.model, **policy, base_url=url, api_key=key)
        for url, key in pair_up(**members(args))
    ]
    return max(anyio.run(_examine, llm) for llm in clients)


def _say(topic: str, finding: object) -> None:
    print(f"{topic:<22}{inert(str(finding))}", flush=True)


async def _examine(llm: Client) -> int:
    async with llm:
        _say("Model", llm.model)
        _say("Address", llm.addresses[0])
        stream, arrivals = await _ask(llm, "Name five colours, in one short sentence.", _ENOUGH)
        if stream.error:
            _say("Failed", _described(stream.error))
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
        usage, thinks = stream.usage, bool(stream.state.reasoning)
        _say("Usage", f"{usage.input_tokens} in, {usage.output_tokens} out" if usage.raw else "not reported")

        stream, _ = await _ask(llm, "Write a long story about a lighthouse.", _FEW_TOKENS)
        _say("At the token limit", stream.error or _finish_reason(stream))

        _say("Tool call", await _try_tool(llm))
        _say("Schema", await _try_schema(llm))

        prefill = await llm.probe_prefill()
        _say("Prefill", _PREFILL[prefill])
        _say("After a cut", _advice(llm.model, works=prefill in ("continues", "echoes")))
        _say("Thinking", _on_thinking(await llm.probe_thinking(), is_shown=thinks))
    return 0


async def _try_tool(llm: Client) -> str:
    """A whole round, since some endpoints refuse only the turn that brings the result back."""
    cities = []

    def get_temperature(city: str) -> str:
        """Get the present temperature in a city."""
        cities.append(city)
        return "17 degrees Celsius"

    try:
        agent = Agent(llm, [get_temperature], max_steps=3)
        result = await agent.ask("What is the temperature in Oslo now? Use the tool.", max_tokens=_ENOUGH)
    except StreamkitError as error:
        return f"failed {'after' if cities else 'before'} the tool ran: {_described(error)}"
    if cities:
        return "yes: the model called it, and took its result"
    return (
        "no: its arguments were wrong" if result.tool_calls else "no: the model answered without calling it"
    )


async def _try_schema(llm: Client) -> str:
    try:
        result = await llm.ask("Name a capital city, as JSON.", output_type=_CITY, max_tokens=_ENOUGH)
    except StreamkitError as error:
        return f"failed: {_described(error)}"
    answers = sum(record.outcome == "done" for record in result.history)
    return "yes: the first answer fitted" if answers == 1 else f"not enforced: answer {answers} fitted"


def _on_thinking(continued: list[str] | None, *, is_shown: bool) -> str:
    if continued is None:
        return _PREFILL["unknown"]
    if continued:
        return _THINKING[tuple(continued)]
    return "starts again after a cut" if is_shown else "the model showed none"


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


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


def _advice(model: str, *, works: bool) -> str:
    if not works:
        return "the answer is requested again"
    if preset_of(model).prefill:
        return "the answer is continued"
    return "the answer is requested again; --resume prefill would continue it"
