"""Figures for Arm cores that need no board."""
