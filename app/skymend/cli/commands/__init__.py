"""One module per group of commands. Each command parses its options, calls one API function and prints."""
