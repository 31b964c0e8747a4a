"""Recipes, and `convert batch`, which runs many conversions."""
