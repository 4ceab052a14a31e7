"""The commands of `veilvit-owner`: thin shells over the Python API."""
