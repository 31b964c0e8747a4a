"""`convert bench` measures a bundle's speed, and `convert tune` finds the fastest settings."""
