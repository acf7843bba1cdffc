"""What a decision problem is: models, objectives and transitions."""
