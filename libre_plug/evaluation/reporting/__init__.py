"""Evaluation results as text tables, plots, JSON and HTML."""
