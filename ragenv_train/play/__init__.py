"""What a run needs to play its episodes: the environments, and the order of their tasks."""
