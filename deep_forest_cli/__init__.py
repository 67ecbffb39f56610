"""The `deep-forest` command."""
