# Shared by the tasks whose environment lists its actions, such as Sokoban's four moves.
recipe:
  pretrained: starpo_s
  small: listed_moves
  random: listed_moves+from_scratch
