"""Procedural geometry and textures of trees, terrain and stands."""
