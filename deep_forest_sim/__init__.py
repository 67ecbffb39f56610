"""Procedural forests, simulated survey flights, two renderers and ground-truth labels."""
