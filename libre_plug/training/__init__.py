"""The regularizer and the built-in training loop, with one strategy for each posterior."""
