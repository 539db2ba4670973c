"""Models behind an OpenAI-compatible endpoint: a judge, an opponent or a player.

`client.ApiClient` is the one way in which ragenv asks such a model.
"""
