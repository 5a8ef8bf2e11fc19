"""The routes that only convolutions can take."""
