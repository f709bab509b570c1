"""Reading byte ranges, wherever and however the bytes are kept."""
