"""The built-in hosts, and the `attach` function of each."""
