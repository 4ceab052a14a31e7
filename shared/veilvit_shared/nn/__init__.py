"""The networks, which read tiles and not whole images."""
