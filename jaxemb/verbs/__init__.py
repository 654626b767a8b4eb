"""What users ask for: train, load, and all that a loaded model can do."""
