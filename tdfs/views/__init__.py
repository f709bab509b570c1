"""Datasets as plain objects, each made of its parents and one rule. `base` says what a view is."""
