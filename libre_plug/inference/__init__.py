"""Calibration, verdicts, checkpoints and export."""
