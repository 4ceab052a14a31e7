"""veilvit beside plain timm, both measured in one run. See docs/speed.md."""
