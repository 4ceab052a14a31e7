"""The steps behind `Owner`'s methods."""
