"""Checks of a login node, and of a compute node. The second kind runs in the image, and needs torch."""
