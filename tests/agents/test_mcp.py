import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest

from streamkit_engine import Agent, ConfigError, ToolCall, ToolProgress, ToolRunner, open_stream
from streamkit_engine.agents import MCPServer
from tests.agents.support import Script, calling, client, until

pytest.importorskip("mcp")
pytestmark = pytest.mark.anyio

SHOP = [sys.executable, str(Path(__file__).with_name("mcp_shop.py"))]
ORDER = {"items": [{"size": "S", "count": 2}]}


def acts(folder):
    return (folder / "acts").read_text().split() if (folder / "acts").exists() else []


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def http_shop(folder, port):
    with subprocess.Popen([*SHOP, str(port)], cwd=folder) as process:
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert process.poll() is None
                time.sleep(0.02)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


async def call(runner, name, **args):
    (result,) = await runner.run([ToolCall("1", name, args)])
    return result


async def use_everything(server, folder):
    """Returns what the server says of itself."""
    seen = []
    async with ToolRunner([server], on_chunk=seen.append) as runner:
        declared = {each["function"]["name"]: each["function"] for each in runner.schemas}
        assert list(declared) == ["about", "die_once", "hang", "photo", "refuse", "shop_order"]
        assert declared["shop_order"]["description"] == "Place an order."
        item = declared["shop_order"]["parameters"]["$defs"]["Item"]["properties"]
        assert (item["size"]["enum"], item["count"]["exclusiveMinimum"]) == (["S", "L"], 0)

        assert (await call(runner, "shop_order", **ORDER)).result == "ordered 2"
        assert [each.message for each in seen if type(each) is ToolProgress] == ["", "packing", "2 of 2"]
        assert "Invalid arguments" in (await call(runner, "shop_order", items=[{"size": "M"}])).error
        assert (await call(runner, "refuse")).error.endswith("out of stock")
        text, image = (await call(runner, "photo", size=500_000)).result
        assert (text["text"], image["image_url"]["url"]) == (
            "The shop.",
            "data:image/png;base64," + "cG5n" * 500_000,
        )

        async with anyio.create_task_group() as group:
            group.start_soon(call, runner, "hang")
            await until(lambda: "hanging" in acts(folder))
            group.cancel_scope.cancel()
        await until(lambda: "cancelled" in acts(folder))
        return json.loads((await call(runner, "about")).result)


async def test_a_server_on_stdio(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    about = await use_everything(MCPServer(SHOP, cwd=tmp_path, env={"MINE": "1"}), tmp_path)
    assert (about["env"]["MINE"], "OPENAI_API_KEY" in about["env"]) == ("1", False)
    assert not is_running(about["pid"])


async def test_a_server_over_http_and_its_death(tmp_path):
    port = free_port()
    with http_shop(tmp_path, port) as url:
        server = MCPServer(url, headers={"Authorization": "Bearer mine"})
        assert (await use_everything(server, tmp_path))["headers"]["authorization"] == "Bearer mine"
        with pytest.raises(ConfigError, match="HTTP 404") as refused:
            await ToolRunner([MCPServer(f"{url}/wrong?key=secret")]).__aenter__()
        assert "secret" not in str(refused.value)

        async with ToolRunner([server]) as runner:
            (tmp_path / "status").write_text("400")
            assert (await call(runner, "shop_order", **ORDER)).result == "ordered 2"
            (tmp_path / "status").write_text("502")
            assert (await call(runner, "shop_order", **ORDER)).error.startswith("Outcome unknown")
            assert (await call(runner, "die_once")).error.startswith("Outcome unknown")
            assert "was not run" in (await call(runner, "shop_order", **ORDER)).error
            with http_shop(tmp_path, port):
                assert (await call(runner, "shop_order", **ORDER)).result == "ordered 2"
    assert (acts(tmp_path).count("die_once"), acts(tmp_path).count("order")) == (1, 4)


async def test_a_call_whose_server_dies_is_not_repeated_whatever_its_hints(simulator, tmp_path):
    script = Script(calling("die_once"), calling("shop_order", **ORDER), "Done.")
    async with client(simulator(reply=script)) as llm:
        agent = Agent(llm, [MCPServer(SHOP, cwd=tmp_path, approval=["shop.*"])])
        with pytest.raises(RuntimeError, match="enter the agent first"):
            agent.source("Buy")
        async with agent, open_stream(agent.source("Buy")) as stream:
            await until(lambda: stream.approvals)
            assert acts(tmp_path) == ["die_once"]
            stream.approve(stream.approvals[0])
            died, ordered = (await stream.wait()).result().tool_calls
    assert (died.outcome_unknown, ordered.result) == (True, "ordered 2")
    assert (acts(tmp_path), dict(agent.tools)) == (["die_once", "order"], {})


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_server_is_started_again_once_for_all_and_an_idempotent_call_repeated(tmp_path):
    async with ToolRunner([MCPServer(SHOP, cwd=tmp_path, idempotent="die_once")]) as runner:
        assert (await call(runner, "die_once")).result == "survived"
        pid = json.loads((await call(runner, "about")).result)["pid"]
        os.kill(pid, signal.SIGKILL)
        await until(lambda: not is_running(pid))
        await anyio.wait_all_tasks_blocked()
        results = await runner.run([ToolCall(str(id), "about", {}) for id in range(4)])
    (new_pid,) = {json.loads(each.result)["pid"] for each in results}
    assert not is_running(new_pid)


# The handshake of the protocol before 2026, and what the official server would not send.
OLD_SERVER = """
import json, sys
def listed(name, **schema):
    return {"name": name, "inputSchema": {"type": "object", **schema}}
pages = {
    None: {"tools": [listed("9" * 70)], "nextCursor": "more"},
    "more": {"tools": [listed("look", properties={"a": {"$ref": "http://127.0.0.1:1/a"}})]},
}
for line in sys.stdin:
    asked = json.loads(line)
    params = asked.get("params") or {}
    answer = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "old", "version": "1"}},
        "tools/list": pages[params.get("cursor")],
        "tools/call": (params.get("arguments") or {}).get("a"),
    }.get(asked["method"])
    reply = {"result": answer} if answer else {"error": {"code": -32601, "message": "No such thing"}}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **reply}), flush=True)
"""
OLD = [sys.executable, "-c", OLD_SERVER]


async def test_an_older_server_with_pages_odd_names_and_other_content():
    blocks = [
        {
            "type": "resource",
            "resource": {"uri": "file:///a", "mimeType": "text/plain", "blob": "SXRzIHRleHQu"},
        },
        {"type": "resource_link", "uri": "file:///b", "name": "b"},
        {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"},
    ]
    async with ToolRunner([MCPServer(OLD), MCPServer(OLD, prefix="my_", only=["look"])]) as runner:
        long, *others = (each["function"]["name"] for each in runner.schemas)
        assert (len(long), long[:3], others) == (64, "_99", ["look", "my_look"])
        text, link, audio = (await call(runner, "my_look", a={"content": blocks})).result.splitlines()
        assert (text, json.loads(link)["uri"], "audio/wav" in audio) == ("Its text.", "file:///b", True)
        assert (await call(runner, "look", a={"content": [], "structuredContent": {"n": 1}})).result == {
            "n": 1
        }
        assert (await call(runner, long)).error == "No such thing"
        assert (await call(runner, "look", a={"content": 7})).error.startswith("Outcome unknown")


async def test_ask_starts_a_server_for_its_own_run(simulator):
    script = Script(calling("look", a={"content": [{"type": "text", "text": "seen"}]}), "Done.")
    async with client(simulator(reply=script)) as llm:
        assert (await Agent(llm).ask("Look", tools=[MCPServer(OLD)])).tool_calls[0].result == "seen"


@pytest.mark.parametrize(
    ("servers", "cause"),
    [
        ([MCPServer("./no-such-program --key secret")], "no-such-program: No such file"),
        ([MCPServer([sys.executable, "-c", ""])], "Connection closed"),
        (
            [MCPServer([sys.executable, "-c", "import sys; sys.stdin.read()"], start_timeout=0.1)],
            "within 0.1 s",
        ),
        ([MCPServer("http://me:secret@127.0.0.1:1/secret")], "http://127.0.0.1:1: .*ConnectError"),
        ([MCPServer(OLD, approval=["loko"])], "has no tool 'loko'; it has 9+, look"),
        ([MCPServer(OLD), MCPServer(OLD)], "two tools are named .* prefix"),
    ],
)
async def test_a_server_that_cannot_be_used_names_the_cause(simulator, servers, cause):
    with pytest.raises(ConfigError, match=cause) as refused:
        async with Agent(client(simulator()), servers):
            pass
    assert "secret" not in str(refused.value)


def test_agents_import_neither_mcp_nor_the_validator():
    code = "import sys, streamkit_engine.agents.output; print({'mcp', 'jsonschema_rs'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
