"""What a field's bytes mean."""
