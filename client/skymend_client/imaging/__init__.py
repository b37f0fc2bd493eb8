"""Image decoding, metadata, masks and classical image processing."""
