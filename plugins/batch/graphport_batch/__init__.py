"""Recipes: many conversions from one TOML file, on this machine or through another executor."""
