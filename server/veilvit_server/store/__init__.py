"""The database and the stored files."""
