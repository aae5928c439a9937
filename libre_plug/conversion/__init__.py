"""Converting a model: selection, validation, hosts, hooks and the state that they share."""
