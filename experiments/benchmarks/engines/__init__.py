"""Races inference against the engines that people deploy."""
