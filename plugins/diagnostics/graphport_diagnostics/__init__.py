"""Tools that explain a conversion: its report, the place of a fault, and what a file holds."""
