"""The datasets that users hold. Each is a view, with the methods that make others."""
