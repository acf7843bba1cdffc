"""What a posterior says about values and regret, and how far it is from a truth."""
