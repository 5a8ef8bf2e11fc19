"""Makes one op of attention."""
