"""How a trainer's names and layouts become those of the released model."""
