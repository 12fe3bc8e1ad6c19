"""The operations: how one is described, and those that ship, in a folder for each family."""
