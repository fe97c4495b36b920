"""What a job asks for: its partition, nodes, cores, memory and time."""
