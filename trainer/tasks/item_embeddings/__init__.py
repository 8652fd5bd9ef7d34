"""Models that learn item vectors from sessions or edges. They have no query tower: a query is made of items."""
