"""From a table of who was in what state, what was done and what followed, to transitions."""
