"""The drone's persistent state: settings, keys, models and the message ledger."""
