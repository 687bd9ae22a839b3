"""trace, log and top."""
