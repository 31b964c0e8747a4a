"""The Rockchip RKNN backend for graphport."""
