"""Trains language models on ragenv environments. Run it as `python -m ragenv_train`."""
