"""Where each table lives, and what that costs."""
