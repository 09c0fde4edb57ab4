"""Training checkpoints to checked Hugging Face folders."""
