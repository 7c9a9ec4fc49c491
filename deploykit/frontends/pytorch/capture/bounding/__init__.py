"""Proofs of how long a list can get, by abstract interpretation of the numbers that decide its length."""
