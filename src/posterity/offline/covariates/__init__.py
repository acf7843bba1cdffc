"""Cross-fitted, doubly robust learning and evaluation of policies, from a log with covariates."""
