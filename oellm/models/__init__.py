"""Model shapes (torch-free, in `flavors`), layers, initial weights, the loss and sharding."""
