"""Turns a graph into native code. `build.py` joins the parts."""
