"""What passes from one iteration of a loop to the next, or from one call to the next."""
