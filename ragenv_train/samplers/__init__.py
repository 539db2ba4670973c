"""Implementations of `ragenv.rollout.Sampler`."""
