"""The fleet server. It receives only aggregates, and has no code that opens an image or a flight log."""
