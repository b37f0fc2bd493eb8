"""The ServerApp: training runs, FedAvg and secure aggregation over any Flower `Grid`."""
