"""The Qualcomm QNN backend for graphport."""
