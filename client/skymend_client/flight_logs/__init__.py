"""Flight logs of every supported format, parsed into one `Track`. Logs never leave the client."""
