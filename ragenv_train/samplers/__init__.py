"""Engines that sample from a policy, and the replica that keeps one in step with the learner."""
