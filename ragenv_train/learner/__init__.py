"""Turns episodes into weight updates, in four stages: select, score, estimate and optimise."""
