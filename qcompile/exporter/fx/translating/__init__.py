"""Walks an FX graph and builds the IR's graph, with the translators in `aten`."""
