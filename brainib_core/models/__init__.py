"""BrainIB and its baseline, on dense batched tensors."""
