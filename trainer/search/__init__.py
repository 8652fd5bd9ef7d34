"""The best items of a whole catalogue, exactly or through an index."""
