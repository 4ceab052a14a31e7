"""What the owner keeps on disk for each model."""
