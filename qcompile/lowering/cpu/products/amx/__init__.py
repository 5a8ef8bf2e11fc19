"""The routes of a matrix unit, which multiplies 16 rows by 16 columns at once."""
