"""How each kind of kernel runs on a CPU."""
