"""The built-in durable inbox."""
