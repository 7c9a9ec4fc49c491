"""Rewrite the user's functions in memory, so that their control flow asks `runtime` what to do."""
