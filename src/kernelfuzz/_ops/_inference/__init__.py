"""Works out the description of an operation from its reference and one example call."""
