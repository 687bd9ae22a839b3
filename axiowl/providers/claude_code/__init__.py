"""Claude Code: sessions found in its own files, and mail posted to the inbox socket that each open one has."""
