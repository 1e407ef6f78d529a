"""One labelling job, written for each tool as its users would. `benchmarks.labelling` runs it.

    PYTHON labellers.py TOOL URL FOLDER

It imports only the tool that it is told to, so any environment that has that one can run it. It reads
FOLDER/in.jsonl, and writes FOLDER/result.json: each row's answer, and what the job cost after the imports.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

CONCURRENCY = 100
TEMPLATE = "Label this note. {note}"
UNLIMITED = 10**9

Job = Callable[[list[dict[str, Any]]], list[Any]]
"""Gives each row's answer as JSON data, or None where the tool says that the row failed."""


class Label(BaseModel):
    label: Literal["even", "odd"]
    number: int


def right_answer(number: int) -> dict[str, Any]:
    return {"label": "odd" if number % 2 else "even", "number": number}


def reply(request: Any) -> str:
    if not request.messages[0].text.startswith("Label"):  # Curator first tries a schema of its own
        return '{"name": "Jason", "age": 25}'
    return json.dumps(right_answer(int(request.messages[0].text.split()[-1])))


def careless_reply(request: Any) -> str:
    """The first answer to one row in fifty breaks the schema."""
    is_careless = request.attempt == 1 and request.prompt.endswith(("17", "67"))
    return '{"label": "unsure", "number": 0}' if is_careless else reply(request)


def with_map(url: str, folder: Path) -> Job:
    from streamkit_engine import SyncClient

    def job(rows: list[dict[str, Any]]) -> list[Any]:
        with SyncClient("openai:gpt-6.1-sol", base_url=url, api_key="none") as llm:
            options = {"store": folder / "journal", "concurrency": CONCURRENCY}
            return [row["output"] for row in llm.map(rows, template=TEMPLATE, output_type=Label, **options)]

    return job


def with_run(url: str, folder: Path) -> Job:
    import streamkit_engine.cli.run.command  # noqa: F401
    from streamkit_engine.cli import main

    def job(rows: list[dict[str, Any]]) -> list[Any]:
        files = ["run", str(folder / "in.jsonl"), "-o", str(folder / "out.jsonl"), "--quiet"]
        model = ["--model", "openai:gpt-6.1-sol", "--base-url", url, "--concurrency", str(CONCURRENCY)]
        main([*files, *model, "--template", TEMPLATE, "--schema", "__main__:Label"])
        with (folder / "out.jsonl").open() as file:
            return [json.loads(line)["output"] for line in file]

    return job


def with_curator(url: str, folder: Path) -> Job:
    litellm = find_spec("litellm")
    assert litellm and litellm.origin
    os.environ.update(
        TELEMETRY_ENABLED="false",
        CURATOR_VIEWER="0",
        CURATOR_DISABLE_RICH_DISPLAY="1",
        CURATOR_CACHE_DIR=str(folder),
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        HF_HUB_OFFLINE="1",
        HF_HOME=str(folder),
        TIKTOKEN_CACHE_DIR=str(Path(litellm.origin).parent / "litellm_core_utils/tokenizers"),
    )
    from bespokelabs import curator

    class Labeller(curator.LLM):
        response_format = Label

        def prompt(self, row: dict[str, Any]) -> str:
            return TEMPLATE.format_map(row)

        def parse(self, row: dict[str, Any], response: Label) -> dict[str, Any]:
            return {"id": row["id"], **response.model_dump()}

    def job(rows: list[dict[str, Any]]) -> list[Any]:
        limits = {"max_requests_per_minute": UNLIMITED, "max_tokens_per_minute": UNLIMITED**2}
        backend = {
            "base_url": f"{url}/v1",
            "api_key": "none",
            "max_concurrent_requests": CONCURRENCY,
            **limits,
        }
        labeller = Labeller(
            "gpt-4o-mini", backend="openai", backend_params=backend | {"require_all_responses": False}
        )
        answers = {each.pop("id"): each for each in labeller(rows).dataset.to_list()}
        return [answers.get(row["id"]) for row in rows]

    return job


def with_deluge(url: str, folder: Path) -> Job:
    """With no cache, which is its default and its cheapest. It leaves validation to the caller."""
    from lm_deluge import LLMClient
    from lm_deluge.models import register_model

    def job(rows: list[dict[str, Any]]) -> list[Any]:
        register_model("simulated", "simulated", f"{url}/v1", "OPENAI_API_KEY", supports_json=True)
        limits = {"max_requests_per_minute": UNLIMITED, "max_tokens_per_minute": UNLIMITED**2}
        client = LLMClient("simulated", max_concurrent_requests=CONCURRENCY, **limits)
        prompts = [TEMPLATE.format_map(row) for row in rows]
        responses = client.process_prompts_sync(prompts, output_schema=Label, show_progress=False)
        return [None if each.is_error else json.loads(each.completion) for each in responses]

    return job


def _only_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    """Some of the tools report their use, or fetch data, unless they are told not to."""
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise OSError(f"this benchmark stays on this machine, and {arguments[0]} was asked for")


def main(tool: str, url: str, folder: Path) -> None:
    sys.addaudithook(_only_loopback)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["OPENAI_API_KEY"] = "none"
    job = {"map": with_map, "run": with_run, "curator": with_curator, "deluge": with_deluge}[tool](
        url, folder
    )
    rows = [json.loads(line) for line in (folder / "in.jsonl").read_text().splitlines()]
    cpu, wall = time.process_time(), time.perf_counter()
    answers = job(rows)
    cost = {"cpu": time.process_time() - cpu, "seconds": time.perf_counter() - wall}
    (folder / "result.json").write_text(json.dumps({"answers": answers, **cost}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
