"""An MCP server with one tool. It needs `pip install mcp`. From the repository's root:

rlhf chat model.path=Qwen/Qwen2.5-0.5B-Instruct tools.mcp=examples/mcp/servers.json --prompt "What is 317 * 42?"
"""

from mcp.server import MCPServer

server = MCPServer("calculator")


@server.tool()
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


if __name__ == "__main__":
    server.run()
