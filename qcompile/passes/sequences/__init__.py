"""Turns a decoder's step for one sequence into a step that many share."""
