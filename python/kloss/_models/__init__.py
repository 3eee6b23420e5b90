"""Finds the head of a model, and puts kloss between that head and the model's loss."""
