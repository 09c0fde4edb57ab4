"""Prompt embeddings: recipes, tokenising, batching and the text encoder."""
