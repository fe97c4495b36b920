"""All that concerns clusters. Nothing here imports torch.

`oellm submit` reads a profile (`sites`), checks the `image`, settles what to ask of Slurm (`allocation`), works out
what the image must see (`container`), and writes and queues a batch script (`submitting`). That script, `status` and
`stop` then follow the run (`monitoring`). `slurm` has the calls to Slurm, and `offline` serves sites without internet.
"""
