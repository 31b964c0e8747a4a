"""Recipes, and running their jobs."""
