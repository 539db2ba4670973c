"""Scores a policy on held-out tasks, beside baselines and with intervals."""
