"""Text adventures on the textworld package, which runs only in worker processes."""
