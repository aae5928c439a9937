"""Images, batches, labels and decoded model outputs, and their validation."""
