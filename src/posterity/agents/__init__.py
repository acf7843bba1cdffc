"""Agents: their specifications, their running learners, and the loop that runs them."""
