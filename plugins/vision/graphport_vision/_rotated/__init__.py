"""Detection with boxes that are turned."""
