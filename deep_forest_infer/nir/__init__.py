"""Near-infrared (NIR) bands: measured if a flight has one, otherwise predicted from RGB."""
