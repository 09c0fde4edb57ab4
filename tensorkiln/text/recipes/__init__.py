"""Recipes: how a text becomes a tensor, and which one fits a model."""
