"""What is particular to each library: its arrays, its values, and how its objects are restored."""
