"""The fold: rules that make moves work on codes, not on the real values that they stand for."""
