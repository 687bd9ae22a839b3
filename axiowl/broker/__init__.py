"""The one process that owns a state root."""
