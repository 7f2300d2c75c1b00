"""Whole models: finds one in a checkpoint, gives it the names of its library's files, and writes its folder."""
