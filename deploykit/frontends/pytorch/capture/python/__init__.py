"""Python's built-ins, its standard library and numpy, for values that are only known at run time."""
