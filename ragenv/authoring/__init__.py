"""For authors of environments: checking one, and writing out its tasks."""
