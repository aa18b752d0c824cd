"""What each execution provider can run, where that puts each node, and what kernels get wrong."""
