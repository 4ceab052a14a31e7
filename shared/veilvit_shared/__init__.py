"""What the three parties agree on. Only the modules that run a network need torch."""
