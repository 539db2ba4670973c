"""The tool server. Only the command line imports it."""
