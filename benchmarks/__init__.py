"""tdfs beside its peers, or beside another checkout. docs/benchmarks.md has the method."""
