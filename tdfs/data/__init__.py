"""Samples as TensorDicts, for PyTorch. Only this package imports torch."""
