"""Datasets made of other datasets: subsets, mapped samples and mixes."""
