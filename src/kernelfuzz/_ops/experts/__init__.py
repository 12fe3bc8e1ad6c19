"""The experts of a mixture, and the grouping of tokens for them."""
