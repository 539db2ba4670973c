"""`ragenv/Gym-v0`, which makes a task of any Gymnasium environment with discrete actions."""
