# Sokoban under RAGEN's plain StarPO.
defaults: [sokoban]
recipe: starpo
