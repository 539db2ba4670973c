"""Where tasks come from, and how answers to them are graded."""
