"""Asset jobs, and running them without a daemon."""
