"""Bounded NDJSON frames, and the connection that carries them."""
