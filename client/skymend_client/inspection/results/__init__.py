"""The inspection record, its storage, and statistics derived from it."""
