"""Programming and mathematics, with Python at hand."""
