"""Depth estimation from posed views, and digital terrain models."""
