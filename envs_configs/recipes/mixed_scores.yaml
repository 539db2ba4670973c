# Add-on for environments whose scores differ in size: they are standardised within each group.
# The filter is off, because it ranks groups by raw scores and would keep only one environment's.
train: {groups: 12}
reward: {normalization: mean_std}
filter: {ratio: 1}
