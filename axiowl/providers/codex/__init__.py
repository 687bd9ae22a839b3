"""Codex: its terminal (`codex_cli`), and its desktop app and IDE extension (`codex`), which share one home."""
