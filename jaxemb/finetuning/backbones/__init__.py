"""What the models' backbones are made of."""
