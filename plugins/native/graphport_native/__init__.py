"""The native backend for graphport: a model as one small C library."""
