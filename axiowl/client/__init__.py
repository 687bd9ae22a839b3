"""The broker's callers: the Python clients and the light per-call processes."""
