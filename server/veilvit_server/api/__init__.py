"""The HTTP API: its routes, and what stands in front of them."""
