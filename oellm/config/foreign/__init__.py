"""Job files and flags of Titan-OELLM and TorchTitan, translated into our keys before a job is made of them."""
