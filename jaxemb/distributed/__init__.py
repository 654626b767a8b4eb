"""Devices, hosts, and the one `jax.pmap`."""
