"""What the network reads: histories, their tokens, and which tokens each prediction may see."""
