"""Rewrite rules on the graph, and the order in which they run."""
