"""Every provider, the edge that serves it and the store that holds its sessions. Edges are imported on first use."""

from typing import NamedTuple


class Provider(NamedTuple):
    edge: str
    """`module:Class`, under `axiowl.providers`."""
    store: str
    """Providers that share a store share its session ids: one session is one row and one lane."""


PROVIDERS = {
    "mailbox": Provider("mailbox.edge:MailboxEdge", "mailbox"),
    "codex": Provider("codex.edge:CodexEdge", "codex"),
    "codex_cli": Provider("codex.edge:CodexEdge", "codex"),
    "claude_code_cli": Provider("claude_code.edge:ClaudeCodeEdge", "claude"),
    "opencode_cli": Provider("opencode.edge:OpenCodeEdge", "opencode"),
    "copilot_cli": Provider("copilot.edge:CopilotEdge", "copilot"),
    "vscode_native": Provider("vscode.edge:NativeChatEdge", "vscode"),
    "vscode_copilot_backed": Provider("vscode.copilot_backed:CopilotBackedEdge", "copilot"),
    "cursor": Provider("cursor.edge:CursorEdge", "cursor"),
    "cursor_cli": Provider("cursor.edge:CursorEdge", "cursor"),
    "antigravity": Provider("antigravity.edge:AntigravityEdge", "antigravity"),
    "antigravity_cli": Provider("antigravity.edge:AntigravityEdge", "antigravity"),
}


def store_of(provider: str) -> str:
    return PROVIDERS[provider].store if provider in PROVIDERS else provider
