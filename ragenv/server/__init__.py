"""The servers of `ragenv serve`: one for tools, and one for an environment."""
