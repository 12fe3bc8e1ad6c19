"""Running a target: its process, its memory, and the checks around each call."""
