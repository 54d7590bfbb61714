"""Real worker processes under real faults. `python -m tests.faults --help` runs the harness."""
