"""Flight sources: the readers that turn bags, directories and messages into views."""
