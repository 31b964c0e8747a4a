"""Text prompts: lists of them, their tokens, and models that take them at run time."""
