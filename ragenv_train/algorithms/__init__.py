"""Pure functions: filters, advantages and losses.

A name's suffix gives its axes: E episodes, T tokens of an episode, N tokens of a batch.
"""
