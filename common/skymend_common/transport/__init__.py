"""Transport code that the ServerApp and the ClientApp share: Flower imports, query encoding and gRPC channels."""
