"""The schedules of loop nests: moves, elementwise ops and reductions."""
