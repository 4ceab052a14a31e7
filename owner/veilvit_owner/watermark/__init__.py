"""Proving that a model is yours, without changing a weight of it. See docs/watermark.md."""
