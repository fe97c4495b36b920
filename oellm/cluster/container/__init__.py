"""Starting an image: the folders that it binds and the variables that it receives."""
