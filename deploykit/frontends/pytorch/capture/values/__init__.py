"""What stands in for a Python value that is only known at run time."""
