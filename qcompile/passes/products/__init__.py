"""Rules that put products in integers, and that make the work around them cheaper."""
