"""Puts any model to a task: the tasks, their files, heads and scores."""
