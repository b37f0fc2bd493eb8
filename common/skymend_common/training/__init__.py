"""Federated training coordinators, independent of the transport."""
