"""Building blocks, device selection and weights files that all neural networks share."""
