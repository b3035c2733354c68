"""What all routes share: who gets in, the limits, and the way from a body to the bytes of a reply."""
