"""The table of speed, memory and quality in docs/benchmarks.md. Each `generate_*_rows` function defines one group."""
