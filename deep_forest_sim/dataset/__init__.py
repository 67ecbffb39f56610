"""Scene simulation, parallel dataset generation and contact sheets."""
