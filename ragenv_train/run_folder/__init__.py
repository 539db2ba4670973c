"""What a run keeps: its logs, checkpoints, exported models, uploads and tracking."""
