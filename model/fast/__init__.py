"""Fast paths, applied to the plain network from outside, and the checks that they agree with it."""
