"""General-purpose code of the client."""
