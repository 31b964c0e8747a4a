"""Sets verification's tolerances from the source's own rounding errors."""
