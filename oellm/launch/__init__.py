"""Starting the ranks of one node, and reporting how they ended."""
