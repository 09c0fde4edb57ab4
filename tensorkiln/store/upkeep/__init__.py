"""The `cache` commands."""
