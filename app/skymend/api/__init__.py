"""The functions behind the commands, in one module per subject."""
