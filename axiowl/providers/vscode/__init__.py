"""VS Code: its native chats, and the Copilot sessions that it hosts."""
