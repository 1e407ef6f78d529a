"""Headless Chromium: its EventSource, and the dashboard."""

import re
import shutil
from contextlib import asynccontextmanager

import anyio
import pytest
from fastapi import FastAPI
from tenacity import wait_none

from streamkit_engine import (
    Agent,
    Done,
    Error,
    Reasoning,
    Retry,
    Rewind,
    Status,
    Text,
    ToolCallReady,
    ToolResult,
    tool,
)
from streamkit_engine.journal import Claim, Entry, SQLiteJournal
from streamkit_engine.server import create_app
from streamkit_engine.testing import Reply, ToolCall
from streamkit_engine.workers import Job, LocalService
from tests.server.stage import TOKEN, need, served, until
from tests.workers.helpers import client

pytestmark = pytest.mark.anyio
on_sqlite = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)

POLL_FASTER = "{ const set = setTimeout; window.setTimeout = (call, ms) => set(call, ms / 8); }"
MARKUP = '<img src=x onerror="window.hacked = 1"><b>bold'
READ = """async ([token, id]) => {
  await fetch("v1/session", { method: "POST", headers: { Authorization: `Bearer ${token}` } });
  Object.assign(window, { text: "", last: null, source: new EventSource(`v1/streams/${id}/events`) });
  source.onmessage = ({ data }) => {
    last = JSON.parse(data);
    if (last.type === "text") text += last.delta;
    if (last.type === "rewind") text = last.text;
  };
}"""


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def browser():
    chromium = need(shutil.which("chromium"), "chromium on PATH")
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await playwright.chromium.launch(executable_path=chromium, args=[only_loopback])
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser):
    context = await browser.new_context()
    await context.add_init_script(POLL_FASTER)
    page = await context.new_page()
    page.urls, page.problems = [], []
    page.on("request", lambda request: page.urls.append(request.url))
    page.on("pageerror", lambda error: page.problems.append(error))
    page.on("console", lambda line: "Content Security" in line.text and page.problems.append(line.text))
    yield page
    await context.close()
    assert page.problems == []
    assert not [url for url in page.urls if TOKEN in url or not url.startswith("http://127.0.0.1:")]


@pytest.fixture
def local(store_url):
    @asynccontextmanager
    async def start(llm):
        async with (
            SQLiteJournal(store_url) as store,
            LocalService(store, llm) as service,
            served(create_app(service, token=TOKEN)) as site,
        ):
            yield site

    return start


async def holds(page, expression, value):
    with anyio.move_on_after(20):
        while (found := await page.evaluate(expression)) != value:
            await anyio.sleep(0.02)
    assert found == value, expression


async def shows(page, selector, text):
    await holds(page, f"document.querySelector({selector!r})?.textContent", text)


async def mentions(page, selector, words):
    text = f"document.querySelector({selector!r})?.textContent"
    await holds(page, f"{text}?.includes({words!r}) || {text}", True)


@pytest.mark.parametrize(
    ("store_url", "end"), [("sqlite", "done"), ("redis", "error")], indirect=["store_url"]
)
async def test_event_source_reads_resumes_is_rewound_and_stops(site, puppets, page, end):
    await site.submit("a")
    await page.goto(f"{site.url}/health")
    await page.evaluate(READ, [TOKEN, "a"])
    await puppets["a"].say(Text("one\r\ntoo"))
    await holds(page, "text", "one\r\ntoo")
    site.cut_connections()
    await puppets["a"].say(Text(" tree"))
    await holds(page, "text", "one\r\ntoo tree")
    await puppets["a"].say(Rewind("one"), Text(" two"))
    await (puppets["a"].say(Done()) if end == "done" else site.delete("/v1/streams/a"))
    await holds(page, "source.readyState === EventSource.CLOSED", True)
    assert await page.evaluate("[text, last.type, document.cookie]") == ["one two", end, ""]


def job(prompt):
    return Job([{"role": "user", "content": prompt}])


async def sign_in(page, url=None, token=TOKEN):
    if url:
        await page.goto(url)
    await page.fill("#token", token)
    await page.click("#login button")


async def lists(page, *rows, body="streams"):
    await holds(
        page,
        f"[...{body}.rows].map((row) => `${{row.dataset.id}} ${{row.cells[2].textContent}}`)",
        list(rows),
    )


async def open_stream(page, id):
    await page.click(f"tr[data-id='{id}'] a")
    await shows(page, "#watched", id)


async def abort(page):
    await page.click("#abort")
    await page.click("#confirm .danger")


@on_sqlite
async def test_text_stays_text_and_is_rewound(site, service, puppets, page):
    await service.submit("<i>#&id", Job([{"role": "user", "content": MARKUP}]))
    puppet = puppets[MARKUP]
    await puppet.say(Reasoning(MARKUP), Text(MARKUP), ToolCallReady("c", "<u>", {}), ToolResult("c", MARKUP))
    await sign_in(page, site.url)
    await open_stream(page, "<i>#&id")
    for part in ("#text", "#reasoning", "#calls pre", "#asked pre"):
        await shows(page, part, MARKUP)
    await shows(page, "#calls code", "<u>({})")
    assert await page.locator("main img, main i, main u, pre b").count() == 0
    await puppet.say(Rewind("kept"), Text(" and new"))
    await shows(page, "#text", "kept and new")
    await shows(page, "#calls", "")


@on_sqlite
async def test_calls_are_approved_and_denied_and_each_says_what_became_of_it(local, simulator, page):
    @tool(approval=True)
    def pay(account: int) -> str:
        paid.append(account)
        return "receipt 7"

    def reply(request):
        return None if request.step else Reply(tool_calls=[ToolCall("pay", {"account": 2**53 + 1})])

    paid, sim = [], simulator(reply=reply, tokens=3)
    async with client(sim) as llm, local(Agent(llm, [pay])) as site:
        for id in ("yes", "no"):
            await site.submit(id)
        await sign_in(page, site.url)
        await shows(page, "#count-approval b", "2")
        await shows(page, "#count-streaming b", "0")
        await page.click("#count-approval")
        await lists(page, "no needs approval", "yes needs approval")
        await open_stream(page, "no")
        await shows(page, "#approvals pre", '{"account":9007199254740993}')
        await page.fill("#approvals input", "too much")
        await page.click("#approvals .deny")
        await shows(page, "#calls .status", "denied")
        await mentions(page, "#calls pre", "too much")
        await open_stream(page, "yes")
        await page.click("#approvals .approve")
        await shows(page, "#calls .status", "ran")
        await shows(page, "#calls pre", "receipt 7")
        await shows(page, "#outcome", "done")
        await shows(page, "#approvals", "")
    assert paid == [2**53 + 1]


@on_sqlite
async def test_each_ending_is_explained_and_a_failed_stream_is_retried(local, simulator, page):
    def fault(request):
        return {1: 503, 2: 400}.get(request.attempt) if request.prompt == "fails" else None

    def reply(request):
        return Reply("Half", finish_reason=request.prompt) if request.prompt != "fails" else None

    sim = simulator(faults=fault, reply=reply, tokens=5)
    async with client(sim, retry=Retry(wait=wait_none())) as llm, local(llm) as site:
        for id in ("length", "content_filter", "fails"):
            await site.submit(id)
        await sign_in(page, site.url)
        await page.select_option("#filter", "all")
        await lists(page, "fails error", "content_filter filtered", "length cut off")
        await open_stream(page, "length")
        await mentions(page, "#explanation", "token limit")
        await open_stream(page, "fails")
        await mentions(page, "#explanation", "ProviderError · HTTP 400")
        await shows(page, "#asked pre", "fails")
        attempts = await page.locator("#history li").all_inner_texts()
        for attempt, cause in zip(attempts, ("HTTP 503", "HTTP 400"), strict=True):
            assert re.match(rf"\d\d:\d\d:\d\d .*{sim.url}/v1\s+{cause}", attempt)
        await shows(page, "#retries td", "HTTP 503")
        await mentions(page, "#period", "since the start, ")
        await page.click("#retry")
        await shows(page, "#text", sim.answer("fails"))
        await shows(page, "#outcome", "done")
        await shows(page, "#explanation", "")


@on_sqlite
async def test_a_halt_and_a_limit_are_named(local, simulator, page):
    sim = simulator(api_key="right-key")
    async with client(sim) as llm, local(llm) as site:
        await site.submit("a")
        await sign_in(page, f"{site.url}#stream=a")
        await mentions(page, "#troubles", "On worker local, openai:any is halted: AuthFailed")
        await mentions(page, "#explanation", "Waiting: AuthFailed")
        await shows(page, "#outcome", "waiting")
    async with client(sim, api_key="right-key", rpm=1) as llm, local(llm) as site:
        await site.row("a", "done")
        await site.submit("b")
        await sign_in(page, f"{site.url}#stream=b")
        await mentions(page, "#explanation", "limit")
        await shows(page, "#outcome", "waiting")


@on_sqlite
async def test_any_of_2000_streams_can_be_found_and_linked_to(site, service, page):
    ids = [f"s{number}" for number in range(2000)]
    await service.store.claim([Claim(id, {"messages": []}) for id in ids])
    await service.store.write([Entry(id, [Text(f"Of {id}"), Done()], Status.DONE, 1, 1) for id in ids])
    await sign_in(page, site.url)
    await page.click("#count-done")
    for button, first in [(None, 1999), ("#next", 1974), ("#next", 1949), ("#previous", 1974)]:
        if button:
            await page.click(button)
        await lists(page, *(f"s{first - n} done" for n in range(25)))
    await page.fill("#search", "777")
    await lists(page, "s1777 done", "s777 done")
    await open_stream(page, "s777")
    await page.reload()
    await shows(page, "#text", "Of s777")


@on_sqlite
async def test_the_list_goes_on_under_a_resting_pointer(site, puppets, page):
    async def start(ids):
        for id in ids:
            await site.submit(id)
            await puppets[id].say(Text("Hi"))

    await start("abc")
    await sign_in(page, site.url)
    await lists(page, "c streaming", "b streaming", "a streaming")
    await page.hover("tr[data-id='b']")
    await puppets["a"].say(Error("cut", "ConnectionLost"))
    await puppets["b"].say(Done("length"))
    await puppets["c"].say(Done())
    await start("de")
    await holds(page, "ended.rows.length + streams.rows.length", 5)
    await until(
        lambda: page.evaluate("ended.textContent.includes('done') && !ended.textContent.includes('cut')")
    )
    await lists(page, "e streaming", "b cut off", "d streaming")
    assert "ConnectionLost" in await page.inner_text("#ended")
    await puppets["e"].say(*[Text(" word")] * 500)
    await until(lambda: page.evaluate("parseInt(rate.textContent) > 0"))


@pytest.mark.parametrize("store_url", ["redis"], indirect=True)
async def test_figures_are_marked_stale_while_redis_is_away(site, puppets, page, redis_server, monkeypatch):
    await site.submit("a")
    await puppets["a"].say(Text("one"))
    await sign_in(page, f"{site.url}#stream=a")
    await shows(page, "#freshness", "up to date")
    monkeypatch.setattr("streamkit_engine.server.monitor._HEALTH_WAIT", 0.2)
    redis_server.command("SAVE")
    redis_server.kill()
    await mentions(page, "#notice", "the store did not answer")
    await mentions(page, "#freshness", "stale, as of")
    assert await page.evaluate("getComputedStyle(counts).opacity") != "1"
    await page.reload()
    await mentions(page, "#notice", "the store did not answer")
    assert await page.is_visible("#counts")
    monkeypatch.undo()
    redis_server.start()
    await puppets["a"].say(Text(" two"))
    await shows(page, "#text", "one two")
    await shows(page, "#notice", "")


@on_sqlite
async def test_signing_in_and_out_and_aborting_across_a_restart(service, puppets, page):
    async with served(create_app(service, token=TOKEN)) as site:
        await site.submit("a")
        await puppets["a"].say(Text("one"))
        await page.goto(f"{site.url}#stream=a")
        for token, message in [("wrong", "does not accept"), (f"“{TOKEN}”", "Were quotes pasted")]:
            await sign_in(page, token=token)
            await mentions(page, "#refusal", message)
        await sign_in(page)
        await shows(page, "#text", "one")
    await abort(page)
    await shows(page, "#result", "Not aborted: the server is out of reach.")

    async with served(create_app(service, token="another"), port=site.base_url.port):
        await puppets["a"].say(Text(" two"))
        await sign_in(page, token="another")
        await shows(page, "#text", "one two")
        second = await page.context.new_page()
        await sign_in(second, page.url, "another")
        await page.click("#abort")
        await abort(second)
        await shows(second, "#result", "Aborted.")
        await second.close()
        await page.click("#confirm .danger")
        await shows(page, "#result", "Not aborted: it had already ended.")
        await shows(page, "#outcome", "aborted")
        await page.click("#sign-out")
        await page.wait_for_selector("#login")
        assert await page.evaluate("[sessionStorage.length, text.textContent]") == [0, ""]


@on_sqlite
async def test_on_a_phone_ids_are_whole_and_abort_asks_first(site, puppets, page):
    id = "customer-northwind-traders:chat-0a1b2c3d4e5f-0001"
    await site.submit(id)
    await puppets[id].say(Text("Hi"))
    await page.set_viewport_size({"width": 340, "height": 700})
    await sign_in(page, site.url)
    await lists(page, f"{id} streaming")
    boxes = "[document.documentElement, rows, streams.rows[0].cells[0]]"
    assert not await page.evaluate(f"{boxes}.some((box) => box.scrollWidth > box.clientWidth)")
    assert await page.is_hidden("#abort")
    await open_stream(page, id)
    await page.click("#abort")
    await page.keyboard.press("Enter")
    await puppets[id].say(Done())
    await shows(page, "#outcome", "done")
    await shows(page, "#result", "")


@on_sqlite
async def test_mounted_it_takes_the_hosts_cookie_and_shows_only_what_may_be_read(service, puppets, page):
    def authorize(request, action, id):
        return "admin" in request.cookies and id != "private"

    host = FastAPI()
    host.mount("/llm", create_app(service, authorize=authorize))
    async with served(host, "/llm", {"Cookie": "admin=1"}) as site:
        await site.submit("a")
        await service.submit("private", job("a secret"))
        await puppets["a"].say(Text("Hello"))
        assert (await page.goto(site.url)).status == 403
        await page.context.add_cookies([{"name": "admin", "value": "1", "url": site.url}])
        await page.goto(site.url)
        await lists(page, "a streaming")
        await open_stream(page, "a")
        await shows(page, "#text", "Hello")
        assert await page.is_hidden("#login") and await page.is_hidden("#sign-out")
        await page.evaluate("location.hash = 'stream=private'")
        await mentions(page, "#explanation", "you may not read")
        assert "a secret" not in await page.content()
