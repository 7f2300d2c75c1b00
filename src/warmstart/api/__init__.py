"""The public functions, which join live states to files through the engine."""
