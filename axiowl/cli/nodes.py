"""node, list nodes and relay-session."""
