"""Cases from real tensors: dumped to a file, or captured from a live function."""
