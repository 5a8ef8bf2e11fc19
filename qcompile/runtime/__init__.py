"""Calls compiled programs. Nothing here needs the compiler."""
