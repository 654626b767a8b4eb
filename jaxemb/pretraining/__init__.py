"""What the pre-training of GPT and of BERT have in common: settings, defaults and the job."""
