"""Loading a model, and running it on prefix trees. The learner and the sampler share this."""
