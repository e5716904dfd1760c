"""The sections of experiments/benchmark.py. Each prints Markdown tables."""
