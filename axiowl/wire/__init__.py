"""Bounded NDJSON frames, and the connection that carries them."""

PROTOCOL = 1
"""The version of the local protocol, sent in every hello."""
MAX_FRAME_BYTES = 32 * 2**20
"""Room for the largest body when every byte of it is escaped as six."""
MAX_FRAME_VALUES = 1_000_000
"""Room for the states and replies of a send to the most targets."""
