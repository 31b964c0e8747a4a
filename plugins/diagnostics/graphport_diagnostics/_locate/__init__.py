"""After a failed check: the stage, and the layer or node, at which the two sides first part."""
