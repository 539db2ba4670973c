"""ragenv's speed beside its peers'."""
