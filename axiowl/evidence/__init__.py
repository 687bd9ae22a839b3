"""The three JSONL logs: writing them and reading them back."""
