"""`hopline serve`: the WebSocket endpoint, its client, and the studio."""
