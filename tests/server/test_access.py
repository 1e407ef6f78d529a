import time

import pytest
from fastapi import FastAPI, HTTPException

from streamkit_engine import Approval, ConfigError, Done, Text
from streamkit_engine.server import create_app
from tests.server.stage import BEARER, TOKEN, Reader, served

pytestmark = pytest.mark.anyio

MESSAGES = [{"role": "user", "parts": [{"type": "text", "text": "Hi"}]}]
READS = [f"/v1/streams/ann.1{tail}" for tail in ("", "/events", "/approvals", "/request", "/details")] + [
    "/v1/chat/ann.1/stream"
]
MONITORS = ["/v1/streams", "/v1/overview", "/metrics"]
CHANGES = [
    ("POST", "/v1/streams", {"id": "ann.1", "prompt": "ann.1"}),
    ("POST", "/v1/chat", {"id": "ann.1", "messages": MESSAGES}),
    ("POST", "/v1/streams/ann.1/approvals/p", {"approved": True}),
    ("POST", "/v1/streams/ann.1/retry", {}),
    ("DELETE", "/v1/streams/ann.1", None),
    ("DELETE", "/v1/chat/ann.1/stream", None),
]
EVERYTHING = [("GET", path, None) for path in READS + MONITORS] + CHANGES


async def statuses(site, requests, headers=None):
    return {
        (await site.request(how, path, json=body, headers=headers)).status_code
        for how, path, body in requests
    }


def test_there_is_no_open_default():
    for options in ({}, {"token": ""}, {"token": "two words"}, {"token": TOKEN, "authorize": print}):
        with pytest.raises(ConfigError):
            create_app(None, **options)


async def test_everything_with_data_needs_the_token(site):
    await site.submit("ann.1")
    del site.headers["Authorization"]
    for wrong in ("", "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é"):
        requests = [*EVERYTHING, ("POST", "/v1/session", None), ("GET", f"/metrics?token={TOKEN}", None)]
        assert await statuses(site, requests, {"Authorization": wrong.encode()}) == {401}
    assert await statuses(site, [("GET", "/health", None), ("GET", "/", None)]) == {200}


async def test_the_session_cookie_only_reads_and_only_for_a_while(site, monkeypatch):
    await site.submit("ann.1")
    cookie = (await site.post("/v1/session")).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie and TOKEN not in cookie
    del site.headers["Authorization"]
    read = [("GET", READS[0], None)]
    assert await statuses(site, read) == {200}
    assert await statuses(site, [*CHANGES, ("POST", "/v1/session", None)]) == {401}
    assert await statuses(site, read, {"Sec-Fetch-Site": "same-site"}) == {401}
    assert await statuses(site, read, {"Cookie": cookie.split(";")[0].replace("=", "=9")}) == {401}
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert await statuses(site, read) == {401}
    assert await statuses(site, read, BEARER) == {200}


@pytest.fixture
async def mounted(service):
    async def authorize(request, action, id):
        if not (user := request.headers.get("user")):
            raise HTTPException(401, "sign in")
        if (user, action, id) == ("ann", "read", "bob.3"):
            raise HTTPException(404)  # which is a no as well
        return user != "eve" if action == "monitor" else id.startswith(f"{user}.")

    host = FastAPI()
    host.mount("/llm", create_app(service, authorize=authorize))
    async with served(host, "/llm", {"user": "ann"}) as site:
        yield site


async def test_the_host_decides_for_each_stream(mounted, puppets):
    await mounted.submit("ann.1")
    await puppets["ann.1"].say(Text("Hers"), Approval("p"))
    everything = [*EVERYTHING, ("GET", "/", None), ("GET", "/v1/streams/ann.none", None)]
    assert await statuses(mounted, everything, {"user": "eve"}) == {403}
    assert await statuses(mounted, everything, {"user": ""}) == {401}
    assert "approval:p" not in puppets["ann.1"].sink.memo
    await puppets["ann.1"].say(Done())
    assert (await Reader(mounted, "ann.1").take()).text == "Hers"
    assert await statuses(mounted, [("GET", path, None) for path in [*MONITORS, "/"]]) == {200}


async def test_a_listing_names_no_stream_that_may_not_be_read(mounted):
    for id in ("bob.1", "ann.1", "bob.2", "bob.3", "bob.4", "ann.2", "bob.5"):
        await mounted.post("/v1/streams", json={"id": id, "prompt": id}, headers={"user": id[:3]})
    first = await mounted.get("/v1/streams?limit=1")
    second = await mounted.get("/v1/streams", params={"limit": 1, "after": first.json()["next"]})
    assert [page.json()["streams"][0]["id"] for page in (first, second)] == ["ann.1", "ann.2"]
    assert second.json()["next"] is None
    assert "bob" not in first.text + second.text


async def test_a_form_from_another_site_submits_nothing(mounted):
    response = await mounted.post(
        "/v1/streams", content='{"id": "ann.1", "prompt": "x"}', headers={"Content-Type": "text/plain"}
    )
    assert response.status_code == 415


async def test_a_turn_is_authorized_as_its_chat(service, puppets):
    app = create_app(service, authorize=lambda request, action, id: id == "mine")
    async with served(app) as site:
        async with site.stream("POST", "/v1/chat", json={"id": "mine", "messages": MESSAGES}):
            turn = await service.store.labelled("mine")
        assert (await site.get(f"/v1/streams/{turn}")).status_code == 200
        assert (await site.get("/v1/streams/mine~other")).status_code == 403
