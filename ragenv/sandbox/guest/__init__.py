"""The sandbox's own side. It is imported as a top-level package, and imports nothing of ragenv."""
