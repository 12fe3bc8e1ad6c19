"""The operations that carry a state from call to call, as linear attention does."""
