"""Types and formats that the simulator and the inference pipeline share."""
