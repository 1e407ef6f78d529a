"""Every fault of the simulator, through the real SDKs: `whole` is right, and `live` is right or raises."""

import asyncio
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from streamkit_engine import Timeouts
from streamkit_engine.relay import async_http_client, http_client, silence
from streamkit_engine.testing import Fault, FaultKind
from streamkit_engine.testing.faults import QUIRKS
from tests.relay import sdks
from tests.relay.support import QUICK

HERE = Path(__file__).parent
# Tool calls are tested in test_healing.py.
FAULTS = [kind.value for kind in FaultKind if not kind.startswith("tool_")]
REWORDED = "different_retry", "shorter_retry"
HEALING = {"timeouts": Timeouts(idle=0.5), "retry": QUICK, "resume": "restart"}
JS = "chat", "responses", "messages", "gemini"


def first_attempt_fails(request):
    kind = request.prompt.partition("|")[0]
    if request.attempt > 1 and kind not in QUIRKS:
        return None
    return Fault(kind, after=4) if kind in FAULTS else None


@pytest.fixture
def sim(simulator):
    return simulator(tokens=6, faults=first_attempt_fails)


def run_sync(jobs, clients):
    programs = {}

    def one(job):
        program, url, prompt, params = job
        try:
            return programs[program, url](prompt, **params)
        except Exception:
            return None

    programs |= {(program, url): program(url, clients(url)) for program, url in {job[:2] for job in jobs}}
    with ThreadPoolExecutor(64) as threads:
        return list(threads.map(one, jobs))


def run_async(jobs, clients):
    async def run():
        made = {url: clients(url) for url in {job[1] for job in jobs}}
        programs = {(program, url): program(url, made[url]) for program, url in {job[:2] for job in jobs}}
        room = asyncio.Semaphore(64)

        async def one(program, url, prompt, params):
            async with room:
                return await programs[program, url](prompt, **params)

        texts = await asyncio.gather(*(one(*job) for job in jobs), return_exceptions=True)
        for each in made.values():
            await each.aclose()
        return [text if isinstance(text, str) else None for text in texts]

    return asyncio.run(run())


def run_js(jobs, clients=None):
    node = shutil.which("node")
    if not (node and (HERE / "node_modules").is_dir()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs Node.js, and `npm install` in tests/relay"
        )
    ran = subprocess.run(
        [node, HERE / "ask.mjs"], input=json.dumps(jobs), capture_output=True, text=True, timeout=90
    )
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


@pytest.fixture(params=["sync", "async", "JavaScript"])
def language(request, http):
    """Its programs, and how to run them with a plain HTTP client."""
    return {
        "sync": (sdks.SYNC, lambda jobs: run_sync(jobs, lambda url: http)),
        "async": (sdks.ASYNC, lambda jobs: run_async(jobs, lambda url: httpx2.AsyncClient(verify=False))),
        "JavaScript": (JS, run_js),
    }[request.param]


def name(program):
    return getattr(program, "__name__", program)


def check_every_fault(sim, programs, urls, run, run_directly):
    cases = [(program, mode, fault) for fault in FAULTS for mode in urls for program in programs]
    jobs = [
        (each, urls[mode], f"{fault}|{mode}|{name(each)}", {"temperature": 0}) for each, mode, fault in cases
    ]
    unreadable = []
    for (program, mode, fault), job, text in zip(cases, jobs, run(jobs), strict=True):
        if text == sim.answer(job[2]) or (text is None and mode == "live" and fault in REWORDED):
            continue
        if fault == "quota":
            assert text is None
        else:
            assert fault in QUIRKS, (job[2], text)
            unreadable.append(((program, sim.url, *job[2:]), text))
    # Nothing has gone wrong with these, so an SDK makes of them just what it does without us.
    if unreadable:
        assert run_directly([job for job, _ in unreadable]) == [text for _, text in unreadable]


def test_every_fault_through_the_proxy(sim, proxy, language):
    programs, run = language
    url = proxy(("sim", sim.url), **HEALING).url
    check_every_fault(sim, programs, {"live": url, "whole": f"{url}/whole"}, run, run)


def test_every_fault_through_the_sync_client(sim, stack, http):
    urls = {"live": sim.url, "whole": sim.url.replace("127.0.0.1", "localhost")}
    clients = {url: stack.enter_context(http_client(deliver=mode, **HEALING)) for mode, url in urls.items()}
    programs = sdks.chat, sdks.responses, sdks.messages
    check_every_fault(
        sim,
        programs,
        urls,
        lambda jobs: run_sync(jobs, clients.get),
        lambda jobs: run_sync(jobs, lambda url: http),
    )


def test_every_fault_through_the_async_client(sim):
    urls = {"live": sim.url, "whole": sim.url.replace("127.0.0.1", "localhost")}

    def client(url):
        return async_http_client(deliver="live" if url == sim.url else "whole", **HEALING)

    check_every_fault(
        sim,
        (sdks.async_messages, sdks.async_pydantic_ai, sdks.async_langchain),
        urls,
        lambda jobs: run_async(jobs, client),
        lambda jobs: run_async(jobs, lambda url: httpx2.AsyncClient(verify=False)),
    )


def test_empty_events_continuations_and_errors_mean_to_each_sdk_what_they_should(
    simulator, proxy, language, monkeypatch
):
    monkeypatch.setattr(silence, "QUIET", 0.02)
    programs, run = language

    def fault(request):
        if request.is_probe or request.attempt > 1:
            return None
        kind, after = request.prompt.split("|")[:2]
        return Fault(kind, after=int(after), seconds=0.2)

    sim = simulator(tokens=16, first_token_delay=0.1, faults=fault)
    url = proxy(("sim", sim.url)).url
    jobs = [
        (program, url + prefix, f"{case}|{prefix}|{name(program)}", {})
        for program in programs
        for prefix in ("", "/whole")
        for case in ("silent_stall|8", "eof|0", "eof|12")
    ]
    for (program, _, prompt, _), text in zip(jobs, run(jobs), strict=True):
        cannot_heal = prompt.startswith("eof|12||") and name(program).endswith(("responses", "gemini"))
        assert text == (None if cannot_heal else sim.answer(prompt)), prompt
