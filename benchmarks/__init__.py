"""Benchmarks of jaxbayes and its peers. Run one as ``python -m benchmarks.<name>``."""
