"""What is decided before any weights load: hardware, precision and memory."""
