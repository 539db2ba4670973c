"""What the other packages need from the system: threads, event loops, variables and HTTP."""
