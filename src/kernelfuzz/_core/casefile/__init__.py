"""Cases on disk. docs/corpus.md describes the format."""
