"""Records the hidden states of any model. It needs only torch, numpy and xxhash."""
