"""CUDA: the same graphs, fusion and expressions as on a CPU, under schedules for a GPU."""
