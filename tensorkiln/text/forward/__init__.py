"""The fast forward pass. Read `passes` first: it calls the rest in order."""
