"""What is decided before any weights load: hardware, precision, placement and memory."""
