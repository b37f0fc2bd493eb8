"""A Flower `Grid` over one mutual-TLS gRPC stream per drone."""
