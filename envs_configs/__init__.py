"""YAML presets, one per `--env` name, and the hardware profiles that they build on."""
