"""What each tool makes of each fault, with its retries on. Every fault hits only the first attempt."""

import argparse
import asyncio
import importlib.metadata
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from streamkit_engine import Client, Timeouts, open_stream
from streamkit_engine.testing import Fault

from . import gateways
from .clients import chat_text, pydantic_text
from .measure import table
from .server import Server

ATTEMPTS = 5
TIMEOUT = 3
PATIENCE = 25
FAULTS: dict[str, Any] = {
    "None": None,
    "429 with Retry-After": Fault("status", status=429, retry_after=1),
    "503": 503,
    "Connection closed before the first byte": "stale_connection",
    "200 with an HTML page": "html_body",
    "200 with an empty body": "empty_body",
    "200 with a JSON error": "error_body",
    "200 with the whole reply as JSON": "not_streamed",
    "Error event before the first token": Fault("late_error", after=0),
    "Error event mid-answer": "late_error",
    "Connection reset mid-answer": "reset",
    "Connection closed mid-answer": "close",
    "Body ends cleanly mid-answer": "eof",
    "Body ends inside an event": "eof_in_event",
    "[DONE] mid-answer": "bare_done",
    "Silence mid-answer": "silent_stall",
    "Only keep-alives mid-answer": "stall",
    "Body stays open after the answer": "linger",
}
SETTINGS = f"""\
Time limits are {TIMEOUT} s for all, in place of the defaults' minutes. "Hangs": no outcome in {PATIENCE} s.
"Cut" means that part of the answer came back with no exception, though a caller might tell by its finish
reason. "Error" is an exception, which a loop of the caller's own could retry.

- streamkit: default retries; `Timeouts(first_chunk={TIMEOUT}, idle={TIMEOUT})`.
- openai, anthropic: `max_retries={ATTEMPTS - 1}, timeout={TIMEOUT}`, with the `stream()` helper.
- pydantic-ai: `run_stream` over the `AsyncHTTPX2TenacityTransport` of its documentation (`wait_retry_after`,
  {ATTEMPTS} attempts), retrying transport errors too; `timeout={TIMEOUT}`.
- LiteLLM: one deployment in `Router(num_retries={ATTEMPTS - 1}, timeout={TIMEOUT},
  stream_timeout={TIMEOUT})`.
- LiteLLM, continuing: also `enable_mid_stream_fallback_continuation`, and a fallback to a second deployment
  that declares `supports_assistant_prefill`. The model must continue a prefill, as the simulator does.

The second table is of that same openai program, with only its base URL changed.

- Our proxy: `--to openai`, whose answers cannot be continued, or `--to llamacpp`, whose can;
  `--first-chunk-timeout {TIMEOUT} --idle-timeout {TIMEOUT}`.
- LiteLLM's proxy: the router's settings as above, and a fallback to a second deployment.
- smg: its default retries, and `--request-timeout-secs {TIMEOUT}`.
"""

Ask = Callable[[str], Awaitable[str]]


def first_attempt_fails(request: Any) -> Any:
    return FAULTS.get(request.prompt.partition("|")[0]) if request.attempt == 1 else None


def _messages(prompt: str) -> Any:
    return [{"role": "user", "content": prompt}]


def streamkit(url: str, preset: str) -> Ask:
    async def ask(prompt: str) -> str:
        timeouts = Timeouts(first_chunk=TIMEOUT, idle=TIMEOUT)
        async with (
            Client(f"{preset}:m", base_url=url, api_key="k", timeouts=timeouts) as llm,
            open_stream(llm.source(prompt)) as stream,
        ):
            return (await stream.wait()).result().text

    return ask


def openai(url: str) -> Ask:
    from openai import AsyncOpenAI

    sdk = AsyncOpenAI(base_url=f"{url}/v1", api_key=gateways.KEY, max_retries=ATTEMPTS - 1, timeout=TIMEOUT)

    async def ask(prompt: str) -> str:
        async with sdk.chat.completions.stream(model="m", messages=_messages(prompt)) as stream:
            return (await stream.get_final_completion()).choices[0].message.content or ""

    return ask


def anthropic(url: str) -> Ask:
    from anthropic import AsyncAnthropic

    sdk = AsyncAnthropic(base_url=url, api_key="k", max_retries=ATTEMPTS - 1, timeout=TIMEOUT)

    async def ask(prompt: str) -> str:
        async with sdk.messages.stream(model="m", max_tokens=1000, messages=_messages(prompt)) as stream:
            return await stream.get_final_text()

    return ask


def pydantic_ai(url: str) -> Ask:
    from httpx2 import HTTPStatusError, TransportError
    from pydantic_ai import Agent
    from pydantic_ai.models import create_async_httpx2_client
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.retries import AsyncHTTPX2TenacityTransport, RetryConfig, wait_retry_after
    from tenacity import retry_if_exception_type, stop_after_attempt

    config = RetryConfig(
        retry=retry_if_exception_type((HTTPStatusError, TransportError)),
        wait=wait_retry_after(max_wait=120),
        stop=stop_after_attempt(ATTEMPTS),
        reraise=True,
    )
    transport = AsyncHTTPX2TenacityTransport(config, validate_response=lambda reply: reply.raise_for_status())
    http = create_async_httpx2_client(transport=transport, timeout=TIMEOUT)
    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(f"{url}/v1", "k", http_client=http)))
    return lambda prompt: pydantic_text(agent, prompt)


def litellm(url: str, *, continuing: bool) -> Ask:
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import litellm

    litellm.suppress_debug_info, litellm.telemetry = True, False
    params = {"model": "openai/m", "api_base": f"{url}/v1", "api_key": "k"}
    settings: dict[str, Any] = {"num_retries": ATTEMPTS - 1, "timeout": TIMEOUT, "stream_timeout": TIMEOUT}
    models: list[Any] = [{"model_name": "m", "litellm_params": params}]
    if continuing:
        info = {"supports_assistant_prefill": True}
        models.append({"model_name": "spare", "litellm_params": {**params}, "model_info": info})
        settings |= {"fallbacks": [{"m": ["spare"]}], "enable_mid_stream_fallback_continuation": True}
    router = litellm.Router(models, **settings)
    return lambda prompt: chat_text(router.acompletion("m", _messages(prompt), stream=True))


async def outcome(ask: Ask, prompt: str, answer: str) -> str:
    try:
        async with asyncio.timeout(PATIENCE) as patience:
            text = await ask(prompt)
    except Exception:
        return "**hangs**" if patience.expired() else "error"
    if text == answer:
        return "right"
    if answer.startswith(text):
        return "**cut**" if text else "**empty**"
    return "**doubled**" if text.endswith(answer) else "**wrong**"


def libraries(url: str) -> dict[str, Ask]:
    return {
        "streamkit, OpenAI": streamkit(url, "openai"),
        "streamkit, Anthropic": streamkit(url, "anthropic"),
        "openai": openai(url),
        "anthropic": anthropic(url),
        "pydantic-ai": pydantic_ai(url),
        "LiteLLM": litellm(url, continuing=False),
        "LiteLLM, continuing": litellm(url, continuing=True),
    }


def through_gateways(url: str, stack: ExitStack) -> dict[str, Ask]:
    limits = "--first-chunk-timeout", str(TIMEOUT), "--idle-timeout", str(TIMEOUT)
    restarting, continuing = (
        stack.enter_context(gateways.streamkit("--to", f"{preset}@{url}", *limits)).url
        for preset in ("openai", "llamacpp")
    )
    urls = {"Our proxy, whole": f"{restarting}/whole", "Our proxy, live": restarting}
    urls["Our proxy, live, continuing"] = continuing
    if gateways.is_installed("litellm"):
        settings = {"num_retries": ATTEMPTS - 1, "timeout": TIMEOUT, "stream_timeout": TIMEOUT}
        rival = gateways.litellm(url, **settings, fallbacks=[{"m": ["spare"]}])
        urls["LiteLLM's proxy"] = stack.enter_context(rival).url
    if gateways.is_installed("smg"):
        urls["smg"] = stack.enter_context(gateways.smg(url, "--request-timeout-secs", str(TIMEOUT))).url
    return {name: openai(each) for name, each in urls.items()}


def is_sound(fault: str, name: str, cell: str) -> bool:
    if name == "Our proxy, live" and fault != "None":
        return cell in ("right", "error")
    return cell == "right" or not (fault == "None" or name.startswith(("streamkit", "Our proxy")))


async def compare(server: Server, faults: list[str], tools: dict[str, Ask]) -> bool:
    running = {}
    for ask in tools.values():
        await ask("warm-up")  # a late import would hold up the others, and use up their time limits
    for fault in faults:
        for name, ask in tools.items():
            prompt = f"{fault}|{name}"
            running[fault, name] = asyncio.create_task(outcome(ask, prompt, server.answer(prompt)))
        await asyncio.sleep(0.5)
    cells = {key: await task for key, task in running.items()}
    totals = [f"{sum(cells[fault, name] == 'right' for fault in faults)} of {len(faults)}" for name in tools]
    rows = [[fault, *(cells[fault, name] for name in tools)] for fault in faults]
    table(["Fault", *tools], [*rows, ["Right", *totals]])
    return all(is_sound(fault, name, cell) for (fault, name), cell in cells.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    logging.disable()
    faults = ["None", "503", "Body ends cleanly mid-answer"] if args.quick else list(FAULTS)
    with Server(tokens=40, faults=first_attempt_fails) as server, ExitStack() as stack:
        sound = asyncio.run(compare(server, faults, libraries(server.url)))
        sound &= asyncio.run(compare(server, faults, through_gateways(server.url, stack)))
    print(SETTINGS)
    packages = "openai", "anthropic", "pydantic-ai-slim", "litellm"
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    print(
        *(f"Gateway: {gateways.version(name)}" for name in ("litellm", "smg") if name.upper() in os.environ),
        sep="\n",
    )
    if not sound:
        raise SystemExit("streamkit failed a case, or a peer failed without a fault")


if __name__ == "__main__":
    from benchmarks import fault_table  # under this name, the simulator's process can find its functions

    fault_table.main()
