"""A whole fleet on one computer: a real server and one process per drone, on loopback."""
