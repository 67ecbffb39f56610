"""Forest structure metrics of a volume, and change detection between volumes."""
