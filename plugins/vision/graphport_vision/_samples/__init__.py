"""The user's own images, for calibration and for the accuracy budget."""
