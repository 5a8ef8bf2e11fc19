"""Layers that every framework has, built from IR ops. The exporters share them."""
