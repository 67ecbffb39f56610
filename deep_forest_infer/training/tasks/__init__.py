"""The samples, batches and losses of each network. Only these modules import concrete models."""
