"""Antigravity: the app and the IDE (`antigravity`), and agy (`antigravity_cli`)."""
