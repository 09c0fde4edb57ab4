"""Image and video embeddings with the Ming-Omni vision encoder."""
