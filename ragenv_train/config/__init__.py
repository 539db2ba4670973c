"""The training settings, and how the layers of a command line resolve to them."""
