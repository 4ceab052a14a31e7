"""What the three parties agree on. Only `network`, `training` and `hardware` need torch."""
