"""Two targets on one device, and one target on several."""
