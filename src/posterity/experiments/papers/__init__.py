"""The papers' experiments, with the published numbers beside ours."""
