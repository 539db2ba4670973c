"""What the commands print around their work."""
