"""Mail between nodes: one link, on any carrier."""
