"""Scores for images: the networks that give features, the formulas, and the pipeline that joins them."""
