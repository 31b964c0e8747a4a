"""YOLO-World open-vocabulary detectors in plain PyTorch, for graphport."""
