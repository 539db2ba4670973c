"""What a run keeps: its folder, checkpoints, uploads and tracking."""
