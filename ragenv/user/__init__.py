"""The user's own code: finding it, running it, and saying where it failed."""
