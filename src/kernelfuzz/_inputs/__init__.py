"""Making inputs: shapes, layouts, and the families of values that operations share."""
