"""Benchmarks of the installed command. docs/speed.md explains them."""
