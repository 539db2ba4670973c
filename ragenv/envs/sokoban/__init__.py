"""Sokoban: rules, generator, oracle, level files and views."""
