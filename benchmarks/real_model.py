"""Trials with a real llama.cpp server.

Given a URL, a proxy cuts every answer, and the text must equal the uncut one. Given `--serve`, two servers
are started as a pool and one is killed in mid-job: every row must be done, with few tokens generated twice.
"""

import argparse
import asyncio
import json
import re
import shlex
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import takewhile
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from streamkit_engine import Client, Result, StreamQueue, open_stream

from .measure import table

PROMPTS = [
    "Explain how a rainbow forms.",
    "Write a short story about a lighthouse keeper.",
    "List five tips for a good night's sleep.",
    "Write a Python function that checks whether a number is prime.",
    "Describe the city of Paris to a visitor.",
    "Why is the sea salty?",
    "Write a poem about winter.",
    "How do I bake bread?",
]
PARAMS = {"temperature": 0, "max_tokens": 80}
SLOTS = 4  # streams at once on each server of the pool
_CONTENT = re.compile(rb'content":"[^"]')  # the thinking's too
_GENERATED = re.compile(rb'"predicted_n":(\d+)')
_ROW = re.compile(rb"Question (\d+)|X-Streamkit-Probe")


class CuttingProxy:
    """Passes TCP through. Once `cut_after` is set, it drops a connection after that many more deltas."""

    def __init__(self, url: str) -> None:
        self.cut_after: int | None = None
        self.cuts = self.deltas = 0
        self.tokens_by_row: Counter[int | None] = Counter()
        """As the server counts them. A probe's are under None."""
        self._upstream = urlsplit(url)

    async def start(self) -> tuple[asyncio.Server, str]:
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        return server, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{self._upstream.path}"

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(self._upstream.hostname, self._upstream.port)

        row, counted = None, 0

        async def pass_requests() -> None:
            nonlocal row, counted
            with closing(to_server), suppress(ConnectionError):
                while data := await from_client.read(65536):
                    if asked := _ROW.search(data):
                        row, counted = int(asked[1]) if asked[1] else None, 0
                    to_server.write(data)

        requests = asyncio.create_task(pass_requests())
        with closing(to_client), closing(to_server), suppress(ConnectionError):
            while line := await from_server.readline():
                if generated := _GENERATED.search(line):
                    self.tokens_by_row[row] += int(generated[1]) - counted
                    counted = int(generated[1])
                if _CONTENT.search(line) and self._cuts_here():
                    to_client.write(line[: len(line) // 2])
                    break
                to_client.write(line)
        requests.cancel()

    def _cuts_here(self) -> bool:
        self.deltas += 1
        if self.cut_after is None:
            return False
        self.cuts += (cut := self.cut_after == 0)
        self.cut_after = None if cut else self.cut_after - 1
        return cut


async def ask(llm: Client, prompt: str, params: dict[str, object]) -> Result:
    async with open_stream(llm.source(prompt, **params)) as stream:
        return (await stream.wait()).result()


async def probe(url: str) -> str:
    async with Client("llamacpp:m", base_url=url, api_key="none") as llm:
        return await llm.probe_prefill()


async def compare(url: str, prompts: list[str], params: dict[str, object], probes: int) -> bool:
    verdicts = Counter([await probe(url) for _ in range(probes)])
    print(f"The prefill probe, by {probes} fresh clients: {dict(verdicts)}\n")
    proxy = CuttingProxy(url)
    server, proxy_url = await proxy.start()
    rows, mismatches = [], []
    async with server:
        async with Client("openai:m", base_url=proxy_url, api_key="none") as llm:
            uncut = [await ask(llm, prompt, params) for prompt in prompts]
        needed = proxy.deltas
        for preset in "openai", "llamacpp":
            proxy.cuts = proxy.deltas = same = 0
            async with Client(f"{preset}:m", base_url=proxy_url, api_key="none") as llm:
                for number, (prompt, whole) in enumerate(zip(prompts, uncut, strict=True)):
                    proxy.cut_after = whole.usage.output_tokens * (3 + number % 6) // 10
                    again = await ask(llm, prompt, params)
                    expected, found = whole.reasoning + whole.text, again.reasoning + again.text
                    if whole.reasoning:  # its deltas are not one a token, so the limit falls later
                        found = found[: len(expected)]
                    same += found == expected
                    if found != expected:
                        mismatches.append(f"{preset}, {prompt!r}: {_difference(expected, found)}")
            extra = f"{proxy.deltas - needed} of {needed} ({proxy.deltas / needed - 1:.1%})"
            rows.append([preset, proxy.cuts, f"{same} of {len(prompts)}", extra])
    table(["Preset", "Cuts", "Equal to the uncut text", "Extra deltas through the proxy"], rows)
    print("The extra includes the probe and each delta cut in half. Target with prefill: under 5%.")
    if mismatches:
        print(*mismatches, sep="\n")
        print("A prefill is computed in one batch, whose rounding can tip a near tie between two tokens.")
    return not mismatches and len(verdicts) == 1 and all(row[1] == len(prompts) for row in rows)


def _difference(expected: str, found: str) -> str:
    at = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(expected, found, strict=False))))
    return f"after {expected[max(at - 30, 0) : at]!r} came {found[at:][:30]!r}, not {expected[at:][:30]!r}"


@contextmanager
def llama_server(command: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    words = [word.replace("{port}", str(port)) for word in command]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise SystemExit(f"the server ended at once: {shlex.join(words)}")
                time.sleep(0.1)
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _is_ready(url: str) -> bool:
    with suppress(OSError), urlopen(f"{url}/health", timeout=5):
        return True
    return False


def tokens_in(text: str, url: str) -> int:
    """By the server's own tokenizer."""
    with urlopen(Request(f"{url}/tokenize", json.dumps({"content": text}).encode())) as reply:
        return len(json.load(reply)["tokens"])


async def kill_one(command: list[str], resume: str, rows: int, tokens: int) -> tuple[int, int, int, int]:
    """The rows that were done, those that were cut, their final tokens, and the tokens generated besides."""
    with llama_server(command) as (victim, first), llama_server(command) as (_, survivor):
        proxies = [CuttingProxy(first), CuttingProxy(survivor)]
        (doomed, doomed_url), (other, other_url) = [await proxy.start() for proxy in proxies]
        client = Client("llamacpp:m", base_url=[doomed_url, other_url], api_key="none", resume=resume)
        params = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "timings_per_token": True}
        async with doomed, other, client as llm, StreamQueue(2 * SLOTS) as queue:
            prompts = [f"Question {row}. {PROMPTS[row % len(PROMPTS)]}" for row in range(rows)]
            streams = [queue.enqueue(llm.source(prompt, **params)) for prompt in prompts]
            while proxies[0].deltas < SLOTS * tokens // 2 and not all(s.status.finished for s in streams):
                await asyncio.sleep(0.01)
            doomed.close()
            victim.kill()
        passed = proxies[0].tokens_by_row + proxies[1].tokens_by_row
        cut = [row for row in range(rows) if all(proxy.tokens_by_row[row] for proxy in proxies)]
        kept = sum(
            tokens_in((streams[row].state.reasoning + streams[row].text).strip(), survivor) for row in cut
        )
    besides = sum(passed[row] for row in (*cut, None)) - kept
    return sum(stream.status == "done" for stream in streams), len(cut), kept, besides


async def pool_trial(serve: str, thinking_template: str | None, *, quick: bool) -> bool:
    command = [*shlex.split(serve), "-np", str(SLOTS), "-t", "1"]
    commands = {"Text": command}
    if thinking_template:
        commands["Thinking"] = [*command, "--jinja", "--chat-template-file", thinking_template]
    rows, tokens = (2 * SLOTS, 80) if quick else (3 * SLOTS, 120)
    lines, passed = [], True
    for kind, words in commands.items():
        for resume in ("auto",) if quick else ("auto", "restart"):
            done, cut, kept, besides = await kill_one(words, resume, rows, tokens)
            share = besides / max(kept, 1)
            lines.append([kind, resume, f"{done} of {rows}", cut, f"{besides} of {kept} ({share:.1%})"])
            passed &= done == rows and cut > 0 and (resume == "restart" or share < 0.05)
    table(["Cut in", "resume", "Rows done", "Rows cut", "Their tokens generated twice"], lines)
    print(
        "That is all that was generated for them and for probes, less their final tokens. Target: under 5%."
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="such as http://127.0.0.1:8080/v1")
    parser.add_argument("--prompt-cache", action="store_true", help="leave the server's prompt cache on")
    parser.add_argument(
        "--serve", metavar="COMMAND", help="such as 'llama-server -m model.gguf --port {port}'"
    )
    parser.add_argument(
        "--thinking-template", metavar="FILE", help="a chat template that opens a think block"
    )
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    if not (args.url or args.serve):
        parser.error("give a URL, or --serve, or both")
    if args.url and (urlsplit(args.url).scheme != "http" or not urlsplit(args.url).port):
        parser.error("the proxy reads the replies, so give a plain http:// URL with a port")
    # The cache changes how the arithmetic is batched, which can change an answer even at temperature 0.
    params = {**PARAMS, "cache_prompt": args.prompt_cache}
    prompts, probes = (PROMPTS[:2], 2) if args.quick else (PROMPTS, 5)
    passed = not args.url or asyncio.run(compare(args.url, prompts, params, probes))
    if args.serve:
        passed &= asyncio.run(pool_trial(args.serve, args.thinking_template, quick=args.quick))
    if not passed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
