"""Times qcompile beside its peers. Run a module, such as `python -m benchmarks.moves`."""
