"""What plugins give the core, and what they get: hooks, records and the values between stages."""
