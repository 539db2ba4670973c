"""Reading and writing files: users' text, a run's records, and their formats' versions."""
