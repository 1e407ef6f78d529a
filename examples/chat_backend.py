"""A back end for `useChat`, with two users, an MCP server and an approval. See docs/http.md to run it."""

import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.routing import Mount

from streamkit_engine import Agent, Client, ToolContext, tool
from streamkit_engine.agents import MCPServer
from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.server import Allowed, create_app
from streamkit_engine.workers import LocalService

USERS = {"Bearer ann-demo-token": "ann", "Bearer bob-demo-token": "bob"}  # in place of your own sign-in


@tool(approval=True)
def order(item: str, context: ToolContext) -> str:
    """Order an item for the customer."""
    return f"Ordered a {item} for {context.data['user']}."  # the model cannot name another user


def authorize(request, action, id):
    user = USERS.get(request.headers.get("authorization"))
    is_theirs = user is not None and action != "monitor" and id.startswith(f"{user}:")
    return is_theirs and Allowed(tool_data={"user": user})


llm = Client(os.environ.get("MODEL", "openai-responses:gpt-6.1-sol"), base_url=os.environ.get("BASE_URL"))
shop = MCPServer([sys.executable, Path(__file__).with_name("shop_mcp.py")], idempotent=["price"])
agent = Agent(llm, [order, shop], system="You are the assistant of a small shop.")
store = SQLiteJournal("chats.db")
service = LocalService(store, agent, max_tokens=4000)


@asynccontextmanager
async def lifespan(app):
    async with llm, agent, store, service:
        yield


app = Starlette(routes=[Mount("/llm", create_app(service, authorize=authorize))], lifespan=lifespan)
