"""The messages: all SQL, under one group commit."""
