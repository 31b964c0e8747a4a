"""The task of image embeddings, for graphport."""

from graphport_image_embedding._description import Embedder, Embedding

__all__ = ["Embedder", "Embedding"]
