"""Validated scene, flight and species configuration, and the presets that sample it."""
