"""From a log to a decision, with intervals that hold."""
