"""The latents of a diffusers VAE."""
