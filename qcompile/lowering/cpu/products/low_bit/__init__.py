"""The routes that decode narrow weights in registers."""
