"""The owner's half of the paper: making the keys, and encrypting the model."""
