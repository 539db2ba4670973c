"""The tasks that `--env` names, with the recipes in `recipes/` and the machines in `profiles/`."""
