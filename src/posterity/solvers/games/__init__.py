"""Equilibria of Markov games, and their certificates."""
