"""The inputs of attention: which keys each query sees, and the numbers that make a fault show."""
