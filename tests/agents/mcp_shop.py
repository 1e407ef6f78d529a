"""An MCP server on the official package: on stdio or, given a port, over HTTP. It logs to `acts`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field
from starlette.responses import Response

server = MCPServer("shop", log_level="CRITICAL")


def note(act):
    with open("acts", "a") as acts:
        print(act, file=acts)


class Item(BaseModel):
    size: Literal["S", "L"]
    count: Annotated[int, Field(gt=0)]


@server.tool(name="shop.order", annotations=ToolAnnotations(destructive_hint=True))
async def order(items: list[Item], context: Context) -> str:
    """Place an order."""
    await context.report_progress(1, 2, "packing")
    await context.report_progress(2, 2)
    await anyio.sleep(0.05)
    note("order")
    return f"ordered {sum(item.count for item in items)}"


@server.tool()
def refuse() -> str:
    raise ToolError("out of stock")


@server.tool()
def photo(size: int = 3):
    return ["The shop.", Image(data=b"png" * size, format="png")]


@server.tool()
def about(context: Context) -> dict:
    return {"pid": os.getpid(), "env": dict(os.environ), "headers": dict(context.headers or {})}


@server.tool()
async def hang() -> str:
    note("hanging")
    try:
        await anyio.sleep_forever()
    finally:
        note("cancelled")


@server.tool(annotations=ToolAnnotations(idempotent_hint=True, read_only_hint=True))
def die_once() -> str:
    first = not os.path.exists("died")
    note("die_once")
    if first:
        open("died", "w").close()
        os._exit(1)
    return "survived"


def behind_a_gateway(app):
    """The file `status` says how the next call is answered. With 502, that is after the tool has run."""

    async def gateway(scope, receive, send):
        if not (Path("status").exists() and (b"mcp-method", b"tools/call") in scope["headers"]):
            return await app(scope, receive, send)
        status = int(Path("status").read_text())
        Path("status").unlink()
        if status == 502:
            await app(scope, receive, lambda message: anyio.sleep(0))
        return await Response(status_code=status)(scope, receive, send)

    return gateway


if __name__ == "__main__":
    if sys.argv[1:]:
        app = behind_a_gateway(server.streamable_http_app())
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
    else:
        server.run()
