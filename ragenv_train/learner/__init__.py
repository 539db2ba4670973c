"""Turns token rows and advantages into weight updates."""
