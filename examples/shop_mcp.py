"""A shop's MCP server, which chat_backend.py starts. Any other would do."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("shop")
PRICES = {"kettle": 49, "lantern": 25}


@server.tool()
def price(item: str) -> str:
    """What an item costs, in euros."""
    return str(PRICES.get(item, f"We sell only: {', '.join(PRICES)}"))


server.run()
