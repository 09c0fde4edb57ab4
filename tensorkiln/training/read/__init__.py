"""What a trainer uses. It needs only what `Cache` needs."""
