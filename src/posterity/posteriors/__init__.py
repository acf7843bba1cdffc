"""What we believe about a model, given the steps seen."""
