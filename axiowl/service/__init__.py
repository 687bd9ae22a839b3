"""The operations, written once for every front end."""
