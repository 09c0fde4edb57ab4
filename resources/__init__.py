"""Configuration with a lifetime: encoders and launchers."""
