"""Longplay's side of each comparison. `benchmarks.processes.run_script` describes the scripts' arguments and files."""
