"""Results of stages, kept from one conversion to the next."""
