"""The MCP front end, served inside the broker for each `axiowl mcp` pipe."""
