"""A host that runs `axiowl mcp` and speaks JSON-RPC to it by hand, with none of the SDK's start-up cost."""

import itertools
import json


class McpHost:
    def __init__(self, home, *words, meta=None):
        self.process, self.meta = home.start("mcp", *words), meta or {}
        self._ids = itertools.count(1)
        client = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "0"}}
        self.request("initialize", client)
        self.greeting = self.read()
        self.write({"method": "notifications/initialized"})

    def write(self, frame):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **frame}).encode() + b"\n")
        self.process.stdin.flush()

    def read(self):
        return json.loads(self.process.stdout.readline())

    def request(self, method, params):
        self.write({"id": (number := next(self._ids)), "method": method, "params": params})
        return number

    def begin(self, tool, **arguments):
        return self.request("tools/call", {"name": f"axiowl_{tool}", "arguments": arguments, "_meta": self.meta})

    def result(self):
        result = self.read()["result"]
        assert result.get("isError", False) == ("error" in result["structuredContent"])
        return result["structuredContent"]

    def call(self, tool, **arguments):
        self.begin(tool, **arguments)
        return self.result()

    def close(self):
        self.process.communicate(timeout=30)
