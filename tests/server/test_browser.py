"""Headless Chromium: its EventSource, and the dashboard."""

import shutil

import pytest
from fastapi import FastAPI

from streamkit_engine import Done, Error, Rewind, Text, ToolCallReady
from streamkit_engine.server import create_app
from streamkit_engine.workers.service import Job
from tests.server.stage import TOKEN, need, served, until

pytestmark = pytest.mark.anyio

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
    page = await browser.new_page()
    page.urls, page.problems = [], []
    page.on("request", lambda request: page.urls.append(request.url))
    page.on("pageerror", lambda error: page.problems.append(error))
    page.on("console", lambda line: "Content Security" in line.text and page.problems.append(line.text))
    yield page
    await page.close()
    assert page.problems == []
    assert not [url for url in page.urls if TOKEN in url or not url.startswith("http://127.0.0.1:")]


async def holds(page, expression, value):
    async def equal():
        return await page.evaluate(expression) == value

    await until(equal)


async def shows(page, selector, text):
    await holds(page, f"document.querySelector({selector!r})?.textContent", text)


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


async def test_the_dashboard_signs_in_shows_text_as_text_and_aborts(site, service, puppets, page):
    await service.submit("<i>id", Job([{"role": "user", "content": "a"}]))
    await puppets["a"].say(Text(MARKUP), ToolCallReady("c", "<u>", {}))
    puppets["a"].sink.retrying(Error("cut", "ConnectionLost").exception())
    await page.goto(site.url)
    await page.fill("#token", "wrong")
    await page.click("#login button")
    await shows(page, "#notice", "The server does not accept that token.")
    await page.fill("#token", TOKEN)
    await page.click("#login button")

    await shows(page, "#counts .retrying b", "1")
    await shows(page, "#retries .number", "1")
    await page.click("#streams .link")
    await shows(page, "#text", MARKUP)
    await shows(page, "#calls", "<u>({})")
    assert await page.locator("main img, main i, main u, #text b").count() == 0
    await puppets["a"].say(Rewind("kept"), Text(" and new"))
    await shows(page, "#text", "kept and new")
    await shows(page, "#calls", "")
    await page.click("#streams .abort")
    await shows(page, "#outcome", "the stream was aborted")
    await shows(page, "#counts .aborted b", "1")


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_the_dashboard_works_under_a_prefix_with_the_hosts_cookie(service, puppets, page):
    host = FastAPI()
    host.mount("/llm", create_app(service, authorize=lambda request, *_: "admin" in request.cookies))
    async with served(host, "/llm", {"Cookie": "admin=1"}) as site:
        await site.submit("a")
        await puppets["a"].say(Text("Hello"))
        assert (await page.goto(site.url)).status == 403
        await page.context.add_cookies([{"name": "admin", "value": "1", "url": site.url}])
        await page.goto(site.url)
        await page.click("#streams .link")
        await shows(page, "#text", "Hello")
        assert await page.is_hidden("#login")
