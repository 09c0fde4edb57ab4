"""Hidden states: recorded from any model, and normalised into one checked dataset."""
