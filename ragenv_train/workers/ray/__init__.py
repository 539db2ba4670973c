"""The learner, the samplers and the environments in several processes, on Ray."""
