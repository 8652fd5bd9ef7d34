"""Models of the interactions between fields."""
