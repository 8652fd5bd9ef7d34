"""One score for each labelled row."""
