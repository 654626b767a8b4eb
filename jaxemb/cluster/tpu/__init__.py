"""A run on a TPU slice, through gcloud."""
