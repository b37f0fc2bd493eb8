"""Template rendering, shared page assets and the loopback web server."""
