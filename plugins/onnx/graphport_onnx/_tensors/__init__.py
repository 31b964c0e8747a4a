"""The task of a model about which only its tensors are known."""
