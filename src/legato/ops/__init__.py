"""Layer arithmetic on torch tensors, shared by prefill and the torch backend."""
