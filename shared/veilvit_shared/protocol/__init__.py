"""What owner, client and server say to each other over HTTP."""
