"""The untrusted party: it stores, fine-tunes and serves, and holds no key."""
