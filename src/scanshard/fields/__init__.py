"""The things that a record can hold, in NumPy alone."""
