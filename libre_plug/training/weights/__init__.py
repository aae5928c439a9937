"""Training candidates that are weights: full copies of a block, and mean fields."""
