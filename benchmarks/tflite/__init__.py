"""Bring a model to the best form for LiteRT, with no TensorFlow."""
