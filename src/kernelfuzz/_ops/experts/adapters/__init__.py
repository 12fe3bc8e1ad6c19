"""The registered targets of each operation in this family."""
