"""Running a plug-in's model at a small size, to find what would spoil its run. All of this needs torch."""
