"""Each operation's float64 answer and verdict. Internal: none of these names is a promise."""
