"""What every layer shares: descriptions, cases, contracts, verdicts and findings."""
