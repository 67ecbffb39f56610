"""The occupancy models, and the protocols through which the pipeline uses them."""
