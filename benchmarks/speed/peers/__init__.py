"""The inference engines of the race `episodes`, each in a process of its own, and their work."""
