"""Turns a graph into native code: fusion, schedules, TIR, the arena plan and the build."""
