"""Planners that need only a simulator and a finite set of actions."""
