"""Experiments that run on this machine, through the product's own cipher and training loop."""
