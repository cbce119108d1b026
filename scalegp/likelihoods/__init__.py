"""The law of an observation, given the latent function."""
