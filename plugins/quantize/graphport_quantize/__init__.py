"""The search for FP16 and INT8 models within the accuracy budget, and `convert dataset`."""
