"""The vision tower of Ming-flash-omni-2.0."""
