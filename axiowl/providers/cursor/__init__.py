"""Cursor: the editor's chats (`cursor`) and those of cursor-agent (`cursor_cli`)."""
