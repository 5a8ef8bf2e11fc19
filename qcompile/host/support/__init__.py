"""The C sources that every CPU model is linked with."""
