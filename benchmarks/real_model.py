"""A real llama.cpp server behind a proxy that cuts every answer: the text must equal the uncut one."""

import argparse
import asyncio
import re
from collections import Counter
from contextlib import closing
from itertools import takewhile
from urllib.parse import urlsplit

from streamkit_engine import Client, Result, open_stream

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
_CONTENT = re.compile(rb'"content":"[^"]')


class CuttingProxy:
    """Passes TCP through. Once `cut_after` is set, it drops a connection after that many more deltas."""

    def __init__(self, url: str) -> None:
        self.cut_after: int | None = None
        self.cuts = self.deltas = 0
        self._upstream = urlsplit(url)

    async def start(self) -> tuple[asyncio.Server, str]:
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        return server, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{self._upstream.path}"

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(self._upstream.hostname, self._upstream.port)

        async def pass_requests() -> None:
            with closing(to_server):
                while data := await from_client.read(65536):
                    to_server.write(data)

        requests = asyncio.create_task(pass_requests())
        with closing(to_client), closing(to_server):
            while line := await from_server.readline():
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
                    text = (await ask(llm, prompt, params)).text
                    same += text == whole.text
                    if text != whole.text:
                        mismatches.append(f"{preset}, {prompt!r}: {_difference(whole.text, text)}")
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8080/v1")
    parser.add_argument("--prompt-cache", action="store_true", help="leave the server's prompt cache on")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    if urlsplit(args.url).scheme != "http" or not urlsplit(args.url).port:
        parser.error("the proxy reads the replies, so give a plain http:// URL with a port")
    # The cache changes how the arithmetic is batched, which can change an answer even at temperature 0.
    params = {**PARAMS, "cache_prompt": args.prompt_cache}
    prompts, probes = (PROMPTS[:2], 2) if args.quick else (PROMPTS, 5)
    if not asyncio.run(compare(args.url, prompts, params, probes)):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
