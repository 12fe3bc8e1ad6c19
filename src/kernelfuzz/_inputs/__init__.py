"""Making inputs: the stream of recipes, and the families that operations share."""
