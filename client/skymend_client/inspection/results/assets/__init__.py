"""The buildings, road sections and lawns of an inspection, detected or imported."""
