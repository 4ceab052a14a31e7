"""The two schemes that encrypt an image."""
