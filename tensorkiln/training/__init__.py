"""Training sets: pinned versions of several caches, joined by sample."""
