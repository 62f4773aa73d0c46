"""A seeded generator of valid kernels, each with its meaning written out in NumPy. See `python -m testing.fuzz -h`."""
