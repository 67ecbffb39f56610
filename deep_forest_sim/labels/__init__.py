"""Ground-truth labels computed from the geometry of a stand."""
