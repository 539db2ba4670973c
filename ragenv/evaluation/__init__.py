"""Judging a policy from its episodes."""
