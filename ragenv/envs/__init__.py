"""The environments, one module or folder each."""
