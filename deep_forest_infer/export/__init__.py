"""Export of volumes and networks to the file formats of other programs."""
