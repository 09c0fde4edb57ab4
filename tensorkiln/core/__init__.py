"""Mechanisms that every pipeline shares. Nothing here imports torch."""
