"""Vision models of Hugging Face transformers, for graphport."""
