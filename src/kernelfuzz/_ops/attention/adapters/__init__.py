"""The targets of the attention operations."""
