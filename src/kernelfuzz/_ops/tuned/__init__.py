"""Looking up tuned configurations."""
