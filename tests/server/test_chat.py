"""The real npm `ai` client, in both major versions."""

import json
import shutil
from pathlib import Path

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from streamkit_engine import (
    Approval,
    Citation,
    Done,
    Error,
    Reasoning,
    Rewind,
    Text,
    ToolCallDelta,
    ToolCallReady,
    ToolCallStart,
    ToolResult,
)
from streamkit_engine.server.ui_parts import UIMessage
from tests.server.stage import BEARER, need, until

pytestmark = pytest.mark.anyio

HERE = Path(__file__).parent


class Chat:
    def __init__(self, process, can_reset):
        self.can_reset, self.state = can_reset, None
        self._input, self._output = process.stdin, BufferedByteReceiveStream(process.stdout)

    async def do(self, method, argument=None):
        await self._input.send(json.dumps([method, argument]).encode() + b"\n")

    @property
    def texts(self):
        messages = self.state["messages"]
        return [
            "".join(part["text"] for part in each["parts"] if part["type"] == "text") for each in messages
        ]

    async def shows(self, status, *texts):
        """Wait for this status, with these as the last messages. Returns the very last."""
        with anyio.move_on_after(30):
            while True:
                self.state = json.loads(await self._output.receive_until(b"\n", 2**20))
                if self.state["status"] == status and tuple(self.texts[-len(texts) :]) == texts:
                    return self.state["messages"][-1]
        pytest.fail(f"waited for {status} {texts}, but it shows {self.state}")


@pytest.fixture(params=["ai6", "ai7"])
async def chat(request, site):
    node = need(shutil.which("node"), "Node.js")
    need((HERE / "node_modules" / request.param).is_dir(), "`npm install` in tests/server")
    can_reset = request.param == "ai7"
    headers = BEARER | ({"x-streamkit-rewind": "reset-step"} if can_reset else {})
    command = [node, HERE / "use_chat.mjs", request.param, f"{site.url}/v1/chat", json.dumps(headers)]
    async with await anyio.open_process(command, stderr=None) as process:
        yield Chat(process, can_reset)
        process.kill()


async def test_it_reads_reasoning_tools_approvals_and_sources(chat, site, puppets):
    await chat.do("sendMessage", {"text": "Pay"})
    await puppets["Pay"].say(Reasoning("Hm"), ToolCallStart("c", "pay"), ToolCallDelta("c", '{"sum": 5'))
    await puppets["Pay"].say(ToolCallReady("c", "pay", {"sum": 5}), Approval("p", "Pay?", "c"), Text("Wait."))
    while (message := await chat.shows("streaming", "Wait.")) and "approval" not in json.dumps(message):
        pass
    [call] = [part for part in message["parts"] if part["type"] == "tool-pay"]
    assert (call["state"], call["input"]) == ("approval-requested", {"sum": 5})
    path = f"/v1/streams/{message['id']}/approvals/{call['approval']['id']}"
    assert (await site.post(path, json={"approved": True})).status_code == 204

    sources = Citation([{"url": "https://example.com", "title": "Bill"}, {"url": "javascript:1"}])
    broken = ToolCallReady("d", "broken", None, "{")
    await puppets["Pay"].say(ToolResult("c", "paid"), broken, sources, Text(" Paid 😀"), Done())
    parts = (await chat.shows("ready", "Pay", "Wait. Paid 😀"))["parts"]
    by_type = {part["type"]: part for part in parts}
    assert (by_type["reasoning"]["text"], by_type["tool-pay"]["output"]) == ("Hm", "paid")
    assert by_type["tool-broken"]["state"] == "output-error"
    assert by_type["source-url"]["url"] == "https://example.com"
    assert "streaming" not in json.dumps(parts)

    picture = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,AAAA"}
    await chat.do("sendMessage", {"text": "And this?", "files": [picture]})
    sent = await until(lambda: puppets["And this?"].messages)
    assert [each["role"] for each in sent] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert sent[1]["tool_calls"][0]["function"] == {"name": "pay", "arguments": '{"sum":5}'}
    assert (sent[2]["content"], sent[5]["content"]) == ("paid", " Paid 😀")
    assert {"type": "image_url", "image_url": {"url": picture["url"]}} in sent[-1]["content"]


async def test_it_resumes_after_a_cut_a_reload_and_the_end(chat, site, puppets):
    await chat.do("sendMessage", {"text": "Hi"})
    await puppets["Hi"].say(Text("one"))
    await chat.shows("streaming", "one")
    site.cut_connections()
    await chat.shows("error", "one")
    await puppets["Hi"].say(Text(" two"))
    await chat.do("resumeStream")
    await chat.shows("streaming", "Hi", "one two")
    await chat.do("reload", chat.state["messages"][:1])
    await puppets["Hi"].say(Text(" three"))
    await chat.shows("streaming", "Hi", "one two three")
    site.cut_connections()
    await chat.shows("error", "one two three")
    await puppets["Hi"].say(Text(" four"), Done())
    await site.row(chat.state["messages"][-1]["id"], "done")
    await chat.do("resumeStream")
    await chat.shows("ready", "one two three four")
    assert chat.texts == ["Hi", "one two three four"]


async def test_it_is_rewound(chat, puppets):
    await chat.do("sendMessage", {"text": "Hi"})
    await puppets["Hi"].say(ToolCallStart("c", "half"), Text("It is wrong"))
    await chat.shows("streaming", "It is wrong")
    await puppets["Hi"].say(Rewind("It is "), Text("right"), Done())
    if not chat.can_reset:
        await chat.shows("error", "It is wrong")
        assert chat.state["error"].startswith("rewound")
        await chat.do("resumeStream")
    message = await chat.shows("ready", "It is right")
    assert chat.texts == ["Hi", "It is right"]
    assert [part["type"] for part in message["parts"]] == ["step-start", "text"]


async def test_a_failed_or_aborted_turn_is_never_ready_and_a_new_one_ends_the_last(chat, site, puppets):
    await chat.do("sendMessage", {"text": "1"})
    await puppets["1"].say(Text("a"), Error("broke", retryable=False))
    await chat.shows("error", "a")
    assert chat.state["error"] == "broke"

    await chat.do("sendMessage", {"text": "2"})
    await puppets["2"].say(Text("b"))
    left = await chat.shows("streaming", "b")
    await chat.do("stop")
    await chat.shows("ready", "b")
    await chat.do("sendMessage", {"text": "3"})
    await puppets["3"].say(Text("c"))
    await chat.shows("streaming", "c")
    await site.row(left["id"], "aborted")
    assert [each["content"] for each in puppets["3"].messages] == ["1", "a", "2", "b", "3"]

    assert (await site.delete("/v1/chat/chat/stream")).json()["aborted"]
    await chat.shows("error", "c")
    assert "aborted" in chat.state["error"]


async def test_what_cannot_be_resumed_or_sent(site):
    assert (await site.get("/v1/chat/new/stream")).status_code == 204
    text, file = {"type": "text", "text": "Hi"}, {"type": "file", "url": "file:///picture.png"}
    for messages, cause in [
        ([], "last message"),
        ([{"role": "user", "parts": [text]}, {"role": "assistant", "parts": []}], "approvals"),
        ([{"role": "user", "parts": [text, file]}], "url must begin"),
        ([{"role": "user", "parts": [text]}, {"role": "user", "parts": []}], "last message"),
        ([{"role": "user", "parts": [{"type": "text"}]}], "message 1: each part"),
        (
            [{"role": "user", "parts": [text, {"type": "tool-pay", "toolCallId": "c"}]}],
            "only the assistant's",
        ),
        ([{"role": "assistant", "parts": [{"type": "tool-pay"}]}], "has no 'toolCallId'"),
    ]:
        response = await site.post("/v1/chat", json={"id": "chat", "messages": messages})
        assert response.status_code == 400
        assert cause in response.text


def test_a_rewind_that_takes_nothing_back_needs_no_reload():
    message, call = UIMessage(can_reset=False), ToolCallReady("c", "f", {})
    message.add([Text("one"), call])
    parts = message.add([Rewind(""), Text("one two"), call, ToolResult("c", 1)])
    assert [part.get("delta", part["type"]) for part in parts] == [
        "text-start",
        " two",
        "tool-output-available",
    ]
    message.add([Rewind(""), Text("one two"), ToolCallReady("c", "f", {"other": 1})])
    assert message.spoiled


def test_a_rewind_compares_each_call_only_a_few_times():
    comparisons = []

    class Id(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(self)
            return str.__eq__(self, other)

    def calls(count):
        return [ToolCallReady(Id(number), "f", {}) for number in range(count)]

    message = UIMessage(can_reset=False)
    message.add(calls(200))
    parts = message.add([Rewind(""), *calls(201)])
    assert {part["toolCallId"] for part in parts} == {"200"}
    assert len(comparisons) < 10 * 200
