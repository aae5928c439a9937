"""From the measurements of a forward pass to the uncertainty and the score."""
