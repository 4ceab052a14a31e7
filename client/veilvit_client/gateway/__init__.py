"""A gateway on the trusted side, which takes plain photos over HTTP and encrypts them."""
