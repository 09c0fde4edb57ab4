"""Prompt embeddings from SGLang's offline engine. Only `host.py` imports sglang."""
