"""Plays the user's own agent, whose calls to the model go to an endpoint that records them."""

from ragenv.endpoint.env import AgentEnv

__all__ = ["AgentEnv"]
