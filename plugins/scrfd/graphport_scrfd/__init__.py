"""SCRFD face and person detectors in plain PyTorch, for graphport."""
