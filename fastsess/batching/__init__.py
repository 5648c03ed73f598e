"""Packs prefixes of sessions into the tensors that a model reads, on the host or on a device."""
