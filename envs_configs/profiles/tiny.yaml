# Any machine, with a built-in model that needs no download.
defaults: [laptop]
model:
  name: tiny
val: {baselines: false}
