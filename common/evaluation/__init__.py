"""Scores for pictures: the networks that give features, the formulas, and the pipeline that joins them."""
