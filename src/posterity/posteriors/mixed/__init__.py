"""A mixed-effects model of rewards, for studies that treat the same subjects many times."""
