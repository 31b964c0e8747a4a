"""Any ``torch.nn.Module`` as a source."""
