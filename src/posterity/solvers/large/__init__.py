"""Exact solvers for large sparse models. Python drives them, a block of states at a time."""
