"""BabyAI's levels, from minigrid."""
