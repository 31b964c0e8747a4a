from support.seeding.detection import SIZES, fit, gist

__all__ = ["SIZES", "fit", "gist"]
OPTIONS = {"max_candidates": 300}
