"""An MCP server on stdio. Its argument says how its tool misbehaves, if at all."""

import os
import sys
import time

from mcp.server import MCPServer

server = MCPServer("adder")
fault = sys.argv[1]


@server.tool()
def add(a: int) -> int:
    """Adds."""
    if fault == "crash":
        os._exit(1)
    if fault == "hang":
        time.sleep(600)
    if fault == "raise":
        raise ValueError("it broke")
    return a + 1


server.run()
