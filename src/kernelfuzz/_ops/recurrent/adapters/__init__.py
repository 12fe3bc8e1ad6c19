"""The targets of the operations that carry a state."""
