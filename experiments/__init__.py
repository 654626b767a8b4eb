"""Settings for runs, and benchmarks. Not part of the installed package."""
