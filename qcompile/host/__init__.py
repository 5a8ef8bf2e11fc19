"""Everything that assumes Linux. A port to another system would change only this package."""
