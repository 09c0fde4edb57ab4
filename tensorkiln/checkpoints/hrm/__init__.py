"""The HRM-Text family of checkpoints."""
