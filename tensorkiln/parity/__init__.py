"""A check that decoding with a KV cache equals the full forward pass."""
