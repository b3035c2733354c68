"""NVRTC, the cubin cache and the launch."""
