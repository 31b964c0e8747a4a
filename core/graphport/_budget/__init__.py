"""The accuracy budget: finding a reduced model, and measuring what it has lost."""
