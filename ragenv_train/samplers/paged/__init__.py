"""The torch sampler on a GPU. These modules need Triton.

`engine` decides what to compute, `pages` where it is kept, and `runner` computes it with `network`,
as the CUDA graphs of `graphs`. `check` compares all this with the plain model before it is used.
"""
