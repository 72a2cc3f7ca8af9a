"""Episodes in `.npz` files: offmap's own, Dreamer's, and plain arrays."""
