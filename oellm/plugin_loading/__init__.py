"""Reading, running and checking a user's plug-in. What such a file may import is in `oellm.plugin`."""
