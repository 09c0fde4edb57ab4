"""What a trainer uses."""
