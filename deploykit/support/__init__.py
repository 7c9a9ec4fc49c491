"""Small tools that every stage uses, and that know nothing of models."""
