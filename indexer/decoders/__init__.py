"""What stored values mean. `registry.py` has one decoder for each kind of value."""
