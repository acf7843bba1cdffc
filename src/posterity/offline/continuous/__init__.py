"""`fit`, for a log whose states are real numbers."""
