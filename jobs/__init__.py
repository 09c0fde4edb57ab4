"""Asset jobs."""
