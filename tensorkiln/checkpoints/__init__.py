"""Training checkpoints to Hugging Face folders that are proven to compute the same function."""
