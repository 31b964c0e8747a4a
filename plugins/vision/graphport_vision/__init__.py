"""Images, pre-processing, decoding, NMS, vision tasks and their metrics, for graphport."""
