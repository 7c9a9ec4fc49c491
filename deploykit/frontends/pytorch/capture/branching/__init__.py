"""Run both sides of a branch, and merge what they leave."""
