"""Prompt files -> (id, text) rows."""
