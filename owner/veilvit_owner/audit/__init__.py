"""Playing the server. Attacks get only what it would hold; `scoring` alone sees the truth."""
