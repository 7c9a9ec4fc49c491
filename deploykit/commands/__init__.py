"""One module per command: the Python API, which strings the stages together."""
