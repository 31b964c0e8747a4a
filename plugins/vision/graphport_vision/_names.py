"""Tensor names that postprocessors write and adapters read. Stored bundles depend on them."""

INPUT = "images"
#: The normalised pixels, with embedded pre-processing. The planes are in the pixels' order, BGR.
NORMALISED = "normalised_images"
#: Put before boxes, scores and keypoints where NMS follows and takes those names.
DECODED = "decoded_"
DECODED_BOXES, DECODED_SCORES = DECODED + "boxes", DECODED + "scores"
#: Put before a map of scores that holds only the cells which can pass the threshold.
SURVIVING = "surviving_"
#: Initializers of the NMS, which verification replaces in its probe.
SCORE_THRESHOLD = "nms_score_threshold"
CLASS_LIMIT = "nms_class_limit"
#: The second input of a model that must know where the padding starts.
IMAGE_SIZES = "image_sizes"

LOGITS = "logits"
#: A segmenter's logits at the input's size, and the labels that it makes of them.
SCORES = "scores"
MASK = "mask"
#: The second input of a model that takes prompts at run time, and the axis that counts them.
TEXT_FEATURES, TEXTS = "text_features", "texts"
KEYPOINTS, KEYPOINT_SCORES = "keypoints", "keypoint_scores"
#: What instance masks are made of, and the masks of a graph that makes them.
MASK_COEFFICIENTS, PROTOTYPES, MASKS = "mask_coefficients", "prototypes", "masks"
#: What a network gives that decodes its candidates itself; see ``Rows``.
ROW_BOXES, ROW_SCORES, ROW_PROPOSALS = "row_boxes", "row_scores", "row_proposals"
ROW_PREFIX = "row_"
CHOSEN, KEPT, KEPT_PREFIX = "chosen_anchors", "kept_rows", "kept_"
KEPT_MASKS = KEPT_PREFIX + MASKS
