"""The model: its numerical core, which does no I/O, its recipe, its backbone and its file format."""
