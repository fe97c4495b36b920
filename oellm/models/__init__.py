"""The models' mathematics. Start reading at `decoder`, then `block`, then one layer such as `attention`.

This folder imports nothing else of oellm, so it can be copied out and used alone.
`shape`, `description`, `kinds` and `torch_free` do not import torch either, so that a login node can size a job.
"""
