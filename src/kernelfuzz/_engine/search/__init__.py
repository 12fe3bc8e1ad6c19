"""Finding faults, shrinking them, and telling one from another."""
