"""The test pipeline and data preprocessor of a config: described as data, and run as they are."""
