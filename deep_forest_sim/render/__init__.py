"""The embedded software renderer and the sensor error model."""
