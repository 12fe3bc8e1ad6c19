"""Tuned GEMM tables: checking them, and fuzzing their shapes."""
