"""timm image classifiers, from the Hugging Face hub or a folder, for graphport."""
