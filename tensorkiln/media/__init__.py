"""Bytes -> upright pixels and frames, and buckets. It knows no model."""
