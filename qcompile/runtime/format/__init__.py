"""The `.qcm` file. `docs/artifacts.md` specifies it."""
