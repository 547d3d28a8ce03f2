"""An MCP server on standard input and output, with one tool. A page has as many lines as are asked for."""

import json
import sys
from typing import Any

TOOL = {
    "name": "open_page",
    "description": "Opens a page of the wiki.",
    "inputSchema": {
        "type": "object",
        "properties": {"title": {"type": "string"}, "lines": {"type": "integer"}},
        "required": ["title", "lines"],
    },
    "annotations": {"readOnlyHint": True},
}


def answer(method: str, params: dict[str, Any]) -> dict[str, Any]:
    if method == "initialize":
        about = {"name": "wiki", "version": "1"}
        return {
            "result": {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
        }
    if method == "tools/list":
        return {"result": {"tools": [TOOL]}}
    if method == "tools/call":
        title, lines = params["arguments"]["title"], params["arguments"]["lines"]
        text = "\n".join(f"Line {line} of the page {title} is about the weather." for line in range(lines))
        return {"result": {"content": [{"type": "text", "text": text}]}}
    return {"error": {"code": -32601, "message": "No such method"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
