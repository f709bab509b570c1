"""`ds.stats()`: one pass over a dataset, which sums up each numeric field and column."""
