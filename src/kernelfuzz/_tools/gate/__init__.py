"""The pre-merge gate. docs/gate.md describes it."""
