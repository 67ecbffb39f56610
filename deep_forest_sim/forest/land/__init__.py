"""Water, open ground, buildings and cars: the parts of a scene that are not vegetation."""
