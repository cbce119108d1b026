"""What a fit decides for itself. This is the only layer that knows several backends."""
