"""One file for each layout of data, and what they share."""
