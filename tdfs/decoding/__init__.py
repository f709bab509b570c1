"""From stored values to tensors: `decode=`, and the decoders that users construct."""
