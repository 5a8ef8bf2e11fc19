"""The `torch.compile` backend: splits a graph, freezes its weights and compiles the parts."""
