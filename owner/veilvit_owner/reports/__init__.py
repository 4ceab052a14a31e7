"""The HTML pages that the owner makes locally."""
