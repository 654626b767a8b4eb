"""What a training step costs on accelerators that are not here."""
