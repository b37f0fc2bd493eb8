"""The server's persistent state: settings, keys, members, the audit log, runs and models."""
