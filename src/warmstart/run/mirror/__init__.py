"""A run's second, slower home: how steps get there, and how they come back."""
