"""The Flower `ClientApp`: how a drone responds to the server's queries, and which it rejects."""
