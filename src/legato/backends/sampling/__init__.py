"""Sampling in torch, which gives the same tokens as the sampler of the decode kernel."""
