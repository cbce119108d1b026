"""scalegp beside its peers. Run as `python -m benchmarks`; docs/benchmarks.md has the method."""
