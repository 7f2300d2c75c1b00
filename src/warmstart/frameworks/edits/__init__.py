"""Tells the hyperparameters that a script has edited from those that its job has changed, and carries edits over."""
