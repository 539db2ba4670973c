# Add-on: GRPO in place of a critic.
advantage: {estimator: grpo}
