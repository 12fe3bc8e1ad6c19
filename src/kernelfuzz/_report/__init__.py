"""Telling what happened: as text, as JSON, and as a script."""
