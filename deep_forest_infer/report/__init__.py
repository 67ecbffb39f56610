"""Reports for users: offline HTML pages of volumes, and text reports of inputs and models."""
