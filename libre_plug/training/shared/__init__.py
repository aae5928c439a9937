"""Fitting shared candidates and the learned score, independently of the host's optimizer."""
