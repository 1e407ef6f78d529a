"""examples/chat_backend.py, run as docs/http.md says."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx

from streamkit_engine.server.listener import listen
from streamkit_engine.testing import Reply, ToolCall

EXAMPLES = Path(__file__).parents[2] / "examples"
ANN, BOB = ({"Authorization": f"Bearer {name}-demo-token"} for name in ("ann", "bob"))


def reply(request):
    if request.step < 2:
        return Reply(tool_calls=[ToolCall(("price", "order")[request.step], {"item": "kettle"})])
    return " ".join(request.tool_results)


def test_ann_orders_through_mcp_and_an_approval_and_bob_can_do_nothing_about_it(simulator, tmp_path):
    sim = simulator(reply=reply)
    environment = os.environ | {"BASE_URL": sim.url, "OPENAI_API_KEY": "none"}
    chat = {"id": "ann:1", "messages": [{"role": "user", "parts": [{"type": "text", "text": "A kettle"}]}]}
    with listen("127.0.0.1", 0) as listener:
        url, socket = f"http://127.0.0.1:{listener.getsockname()[1]}/llm/v1", listener.fileno()
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "--app-dir",
            EXAMPLES,
            "chat_backend:app",
            "--fd",
            str(socket),
        ]
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, pass_fds=[socket])
    with server, httpx.Client(base_url=url, headers=ANN, trust_env=False, timeout=60) as ann:
        try:
            text = ""
            with ann.stream("POST", "/chat", json=chat) as response:
                for part in (
                    json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")
                ):
                    text += part.get("delta", "")
                    if part["type"] == "start":
                        turn = f"/streams/{part['messageId']}"
                    if part["type"] == "tool-approval-request":
                        path, yes = f"{turn}/approvals/{part['approvalId']}", {"approved": True}
                        assert ann.post(path, json=yes, headers=BOB).status_code == 403
                        assert ann.post(path, json=yes).status_code == 204
            assert "49" in text and text.endswith("Ordered a kettle for ann.")
            assert ann.get("/chat/ann:1/stream", headers=BOB).status_code == 403
            assert ann.post("/chat", json=chat | {"id": "bob:1"}).status_code == 403
        finally:
            server.terminate()
