"""A folder or hub id becomes a frozen ModelSpec and named tensors."""
