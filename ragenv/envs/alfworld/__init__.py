"""ALFWorld's household tasks. Its games run in TextWorld's worker processes."""
