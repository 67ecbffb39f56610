"""The parameters, subscriptions and publishers from which the inference nodes are built."""
