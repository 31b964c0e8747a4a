"""Lower precisions within an accuracy budget, and the calibration sets that they need.

Other plugins build on its modules ``accuracy``, ``options`` and ``samples``.
"""
