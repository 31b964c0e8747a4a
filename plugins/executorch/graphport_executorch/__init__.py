"""The ExecuTorch backend for graphport."""
