# Add-on: train on every group.
filter: {ratio: 1}
