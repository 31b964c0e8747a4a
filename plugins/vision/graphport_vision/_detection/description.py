"""A detector as data, what its source shows for verification, and its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from graphport.plugin import Tensors, TensorSpec
from graphport_onnx import Data, Selection
from graphport_vision._description import Array, ImageModel, Labelled
from graphport_vision._names import (
    CHOSEN,
    KEPT,
    KEPT_PREFIX,
    KEYPOINT_SCORES,
    KEYPOINTS,
    MASK_COEFFICIENTS,
    PROTOTYPES,
    ROW_BOXES,
    ROW_PREFIX,
    ROW_PROPOSALS,
    ROW_SCORES,
)

_Asset = Annotated[str, Field(pattern=r"^(\w+/)*\w+\.\w+$")]


class Level(Data):
    """One feature level, and the names of its maps. Each is [B, priors x values, H, W]."""

    stride: PositiveInt
    #: The points or anchors of the first cell, as (centre x, centre y, width, height) in pixels.
    #: A point's width and height are the unit of its distances.
    priors: tuple[tuple[float, float, float, float], ...] = Field(min_length=1)
    scores: str
    boxes: str
    #: Logits of objectness or centredness, whose sigmoid multiplies the scores.
    factors: str | None = None
    #: Offsets from the prior's centre, in its width and height.
    keypoints: str | None = None
    #: Logits of the chance that each keypoint is visible.
    keypoint_scores: str | None = None
    mask_coefficients: str | None = None
    #: Of each prior, for rotated boxes.
    angles: tuple[float, ...] = ()
    #: x1, y1, x2, y2 of each, where a prior is turned to ``Rotation.tall_prior`` unless it is wider
    #: than high. For a square one, rounding in float32 decides that anew in each cell.
    corners: tuple[tuple[float, float, float, float], ...] = ()

    @property
    def maps(self) -> tuple[str, ...]:
        extras = (self.keypoints, self.keypoint_scores, self.mask_coefficients)
        return tuple(filter(None, (self.scores, self.boxes, self.factors, *extras)))


class Rotation(Data):
    """Boxes are (centre x, centre y, width, height, angle), in radians clockwise.

    A box's fifth value, times ``scale`` and plus ``shift``, is added to its prior's angle.
    With the coder "distance", the sides lie along the box's own axes.
    """

    scale: float = 1
    shift: float = 0
    #: With the coder "log-size", the centre moves along the prior's axes.
    along_prior: bool = False
    #: After NMS a box is turned so that its width is the longer side, if this is set, and then
    #: by halves of a turn to an angle from ``lowest`` up to half a turn more.
    longer_side_first: bool = False
    lowest: float | None = None
    #: See ``Level.corners``.
    tall_prior: float = 0
    #: Where an image's two sides are scaled differently, a box's width and height are scaled as
    #: if it were upright.
    scaled_upright: bool = False


class MaskDecoding(Data):
    """How a detection's coarse mask comes about, and how that is taken to the original image.

    With ``coefficients``, a candidate has that many, and they make its logits from the map named
    "prototypes". Without, the network gives the masks; see ``Rows.kept``.
    """

    coefficients: PositiveInt | None = None
    #: If given, the coefficients are the weights and then the biases of 1x1 convolutions, with
    #: ReLU between them. These are the channels that each takes; the last gives one.
    layers: tuple[PositiveInt, ...] = ()
    threshold: float = Field(0.5, ge=0, le=1)
    #: box: probabilities that span the detection's box. box-pixels: the same, with a border of
    #: zeros, and stretched to whole pixels as torchvision does. All others span the input.
    #: whole: probabilities are resized to the input, and its image to the original.
    #: cropped: the same, and zeroed outside the box. cropped-binary: thresholded in between too.
    #: logits: logits are resized to the input, and all of that by the image's scale.
    #: aligned: logits are doubled and their sigmoid is enlarged, both keeping the cells' centres.
    #: cropped-logits: logits are resized to the input, thresholded, and zeroed outside the box.
    kind: Literal[
        "cropped",
        "cropped-binary",
        "cropped-logits",
        "whole",
        "box",
        "box-pixels",
        "logits",
        "aligned",
    ] = "cropped"
    #: The graph resizes the masks to the input, and they are probabilities of every kind.
    full_size: bool = False
    #: The source has no boxes. A box is the one around the coarse mask.
    gives_boxes: bool = False

    @property
    def spans_box(self) -> bool:
        return self.kind.startswith("box")

    @property
    def as_logits(self) -> bool:
        """Whether the coarse masks are logits."""
        return self.kind in ("logits", "cropped-logits", "aligned")

    @property
    def layer_slices(self) -> list[tuple[int, slice, slice]]:
        """For each of ``layers``: its output channels, and where its weights and its biases lie."""
        widths = (*self.layers[1:], 1)
        lengths = [*(a * b for a, b in zip(self.layers, widths, strict=True)), *widths]
        parts = [slice(start, end) for start, end in pairwise(accumulate(lengths, initial=0))]
        return list(zip(widths, parts, parts[len(widths) :], strict=False))


class Proposals(Data):
    """The network chooses among anchors, and works on those further.

    It shows each level's "anchor_scores_N" [B, A], and "chosen_anchors" int32 [B, P]: the best,
    counted through all levels, and -1 where there are no more.
    """

    levels: PositiveInt = 1
    #: If set, NMS goes over the ``limit`` best of each level, with "anchor_boxes_N" [B, A, 4].
    iou_threshold: float | None = None
    limit: PositiveInt | None = None
    #: Boxes with a side of no more than this are left out.
    smallest_side: float = -1
    #: Each row depends on all of the chosen anchors, and on their order.
    interact: bool = False
    #: Features are pooled from "regions_N" [B, P, 4 or 5] this many times. That changes abruptly
    #: at sides that are multiples of ``side_step``, and where the root of the area is a size step.
    poolings: NonNegativeInt = 0
    side_step: PositiveInt | None = None
    size_steps: tuple[float, ...] = ()

    @property
    def scores(self) -> tuple[str, ...]:
        return tuple(f"anchor_scores_{level}" for level in range(self.levels))

    @property
    def boxes(self) -> tuple[str, ...]:
        count = 0 if self.iou_threshold is None else self.levels
        return tuple(f"anchor_boxes_{level}" for level in range(count))

    @property
    def regions(self) -> tuple[str, ...]:
        return tuple(f"regions_{stage}" for stage in range(self.poolings))

    @property
    def maps(self) -> tuple[str, ...]:
        return (*self.scores, *self.boxes, CHOSEN, *self.regions)


class Rows(Data):
    """The network decodes its candidates: "row_boxes" [B, N, 4] and "row_scores" [B, N, C].

    With a ``Rotation``, a box has five values. Where the ``Decoding`` has them, there are also
    "row_keypoints" [B, N, P, 2], "row_keypoint_scores" [B, N, P], and "row_mask_coefficients"
    [B, N, M] with "prototypes".
    """

    proposals: Proposals | None = None
    #: The rows are the best pairs of a proposal and a class, with 0 for the other classes.
    #: "row_proposals" int32 [B, N] has the place of each one's proposal.
    pairs: bool = False
    #: If there are any, the network does NMS too, with no score threshold, and then makes these.
    #: It gives "kept_rows" int32 [B, K], best first and -1 where there are no more, and then
    #: "kept_masks" [B, K, h, w], "kept_keypoints" [B, K, P, 2], "kept_keypoint_scores" [B, K, P].
    kept: tuple[Literal["masks", "keypoints", "keypoint_scores"], ...] = ()
    #: Further outputs, which every form of the graph has too.
    carried: tuple[str, ...] = ()
    #: Further outputs, from before any choice, for verification to compare.
    shown: tuple[str, ...] = ()
    #: The rows are finished detections, with 0 for the other classes and in spare rows. They come
    #: from an NMS with this IoU threshold, which is 1 if there is none or if it is not known.
    finished_at: float | None = Field(None, ge=0, le=1)

    @property
    def after_nms(self) -> tuple[str, ...]:
        return (KEPT, *(KEPT_PREFIX + name for name in self.kept)) if self.kept else ()

    @property
    def maps(self) -> tuple[str, ...]:
        return (
            ROW_BOXES,
            ROW_SCORES,
            *self.after_nms,
            *(ROW_PROPOSALS,) * self.pairs,
            *(self.proposals.maps if self.proposals else ()),
            *self.shown,
            *self.carried,
        )

    @property
    def steady(self) -> tuple[str, ...]:
        """The outputs that no tie can change."""
        if self.finished_at is not None:
            return self.shown
        if self.proposals:
            return (*self.proposals.scores, *self.proposals.boxes, *self.shown, *self.carried)
        return self.shown or (ROW_BOXES, ROW_SCORES)


class Decoding(Data):
    """From the network's maps to boxes and scores, in the input's pixels."""

    #: There are either levels or rows.
    levels: tuple[Level, ...] = ()
    rows: Rows | None = None
    classes: PositiveInt
    #: There is a class for each text that is fed, and ``classes`` is only the usual number.
    varying_classes: bool = False
    #: With softmax there is one more channel, the last, for the background.
    activation: Literal["sigmoid", "softmax", "none"] = "sigmoid"
    #: What a box's four values are, once multiplied by ``stds`` and added to ``means``. Lengths
    #: are in the prior's width and height.
    #: distance, log-distance: from the centre to the left, top, right and bottom.
    #: size, log-size: the centre's shift, then the width and height.
    #: yolov3: the shift is (sigmoid - 0.5) strides, and the size as in log-size.
    #: yolov5: the shift is (2 sigmoid - 1) strides, and the size (2 sigmoid) squared.
    #: corners: x1, y1, x2, y2 from the input's origin, for a network that knows its cells' places.
    coder: Literal[
        "distance", "log-distance", "size", "log-size", "yolov3", "yolov5", "corners"
    ] = "distance"
    #: The network makes a choice in each cell, so its boxes and factors jump at a tie. They are
    #: verified in the detections, and not value by value.
    abrupt: bool = False
    means: tuple[float, float, float, float] = (0, 0, 0, 0)
    stds: tuple[float, float, float, float] = (1, 1, 1, 1)
    #: Logarithms are kept within plus and minus this.
    log_limit: float | None = None
    #: If above 1, each value is the expectation of a softmax over this many bins.
    bins: PositiveInt = 1
    #: If set, boxes, or rotated ones' centres, are clipped from 0 to the input's size less this.
    clip_margin: NonNegativeInt | None = None
    keypoints: NonNegativeInt = 0
    #: Each keypoint has a score.
    keypoint_scores: bool = False
    #: The factors are a decoded tensor of their own, for an ``Admission`` that reads them.
    keep_factors: bool = False
    masks: MaskDecoding | None = None
    rotation: Rotation | None = None

    @property
    def has_builtin_nms(self) -> bool:
        """Whether the network has NMS built in."""
        return bool(self.rows and self.rows.kept)

    @property
    def extras(self) -> tuple[str, ...]:
        """What each candidate has beside its box and its scores, and its detection keeps."""
        has = {
            KEYPOINTS: self.keypoints,
            KEYPOINT_SCORES: self.keypoint_scores,
            MASK_COEFFICIENTS: self.masks and self.masks.coefficients,
        }
        return tuple(name for name, present in has.items() if present)

    @property
    def maps(self) -> tuple[str, ...]:
        if self.rows:
            names = (*self.rows.maps, *(ROW_PREFIX + name for name in self.extras))
        else:
            names = tuple(name for level in self.levels for name in level.maps)
        return (*names, PROTOTYPES) if MASK_COEFFICIENTS in self.extras else names


class Prompts(Data):
    """A model's texts come at run time, as features. The files are assets of the model."""

    width: PositiveInt
    #: A padding prompt follows the user's texts. ``Admission.drop_last_class`` goes with it.
    padding: bool = False
    #: The most texts that the graph takes, beside the padding prompt.
    most: PositiveInt | None = None
    #: .npy: the features of the labels, and last the padding prompt's.
    features: _Asset
    #: ONNX, from "tokens" int64 [texts, length] to "text_features"; and CLIP's merges.txt.
    encoder: _Asset | None = None
    merges: _Asset | None = None
    #: The most tokens that the encoder takes in a text, with its start and end.
    context: PositiveInt = 77


class Detector(ImageModel):
    """The description of a model whose task is "detection".

    Its reference is called with a BGR image and a ``Canvas``, and gives a ``DetectorTrace``.
    With ``prompts`` it also gets ``features`` [texts, width], and has ``encode(texts)``.
    """

    module_outputs: ClassVar[tuple[TensorSpec, ...]] = (
        TensorSpec(
            name=ROW_BOXES,
            dtype="float32",
            shape=("B", "N", 4),
            meaning="boxes as x1, y1, x2, y2 in the input's pixels",
        ),
        TensorSpec(name=ROW_SCORES, dtype="float32", shape=("B", "N", "classes"), meaning="scores"),
    )

    decoding: Decoding
    selection: Selection
    prompts: Prompts | None = None
    #: The network has the second input "image_sizes".
    image_sizes: bool = False
    #: The figure that counts: AP at an overlap of 0.5, or COCO's mean over ten overlaps.
    metric: Literal["AP", "AP50"] = "AP"

    @classmethod
    def for_module(cls, classes: int) -> tuple[dict[str, Any], int]:
        nms = Selection(
            score_threshold=0.05, iou_threshold=0.5, max_detections=100, clip_to_image=True
        )
        return {"decoding": Decoding(rows=Rows(), classes=classes), "selection": nms}, classes

    @staticmethod
    def within(description: Mapping[str, Any]) -> Detector:
        """The detector in the description of a task that builds on one.

        Args:
            description: That task's, as a plan or a manifest has it.
        """
        return Detector.model_validate({name: description[name] for name in Detector.model_fields})


@dataclass(frozen=True)
class DetectorTrace:
    """One image's way through the source. Arrays have a batch axis of length 1."""

    input: Array
    maps: Tensors
    #: Finishes the prediction, in the pixels of the original image.
    select: Callable[[Selection], Detections]
    #: boxes [1, N, 4], scores [1, N, classes] and any keypoints [1, N, P, 2], in input pixels,
    #: and any mask_coefficients [1, N, C].
    #: None if the source does not show them; the maps are then decoded on the host.
    decoded: Tensors | None = None
    #: Where proposals interact: the same image's way, had the source chosen these anchors.
    replay: Callable[[Array], DetectorTrace] | None = None
    #: For rows, as ``Observation.nudged``: ``maps`` again. A PyTorch source does not need it.
    nudged: Tensors | None = None


class Masks:
    """A boolean array [height, width] for each detection. ``numpy.asarray`` gives them all.

    Each is made when it is read, since hundreds at a photo's size would fill the memory.
    """

    def __init__(self, makers: Sequence[Callable[[], Array]]) -> None:
        self._makers = makers

    def __len__(self) -> int:
        return len(self._makers)

    def __getitem__(self, index: int) -> Array:
        return self._makers[index]()

    def __iter__(self) -> Iterator[Array]:
        return (make() for make in self._makers)

    def _where(self, keep: Array) -> Masks:
        return Masks([make for make, kept in zip(self._makers, keep, strict=True) if kept])


def _run_lengths(mask: Array) -> dict[str, Any]:
    """COCO's compressed form."""
    from faster_coco_eval.core.mask import encode

    counts = encode(mask.astype("uint8", order="F"))["counts"]
    return {"size": list(mask.shape), "counts": counts.decode()}


@dataclass(frozen=True, eq=False)
class Detections(Labelled):
    """What was found in one image, best first, in that image's pixels."""

    #: [N, 4]: x1, y1, x2, y2.
    boxes: Array
    scores: Array
    labels: Array
    #: [N, P, 2], where the model has them.
    keypoints: Array | None = None
    masks: Masks | None = None
    #: The name of each class, by label.
    class_names: tuple[str, ...] = ()
    #: [N, P], where the model has them.
    keypoint_scores: Array | None = None

    def above(self, score: float) -> Detections:
        """The detections from that score up.

        Args:
            score: The lowest that is kept.
        """
        return self._where(self.scores >= score)

    def _where(self, keep: Array) -> Detections:
        names = ("boxes", "scores", "labels", "keypoints", "keypoint_scores")
        arrays = {name: vars(self)[name][keep] for name in names if vars(self)[name] is not None}
        return replace(self, masks=self.masks and self.masks._where(keep), **arrays)

    def to_json(self) -> dict[str, Any]:
        columns = {
            "box": self.boxes.tolist(),
            "score": self.scores.tolist(),
            "label": self.labels.tolist(),
            "name": self.names,
        }
        if self.keypoints is not None:
            columns["keypoints"] = self.keypoints.tolist()
        if self.keypoint_scores is not None:
            columns["keypoint_scores"] = self.keypoint_scores.tolist()
        if self.masks is not None:
            columns["mask"] = list(map(_run_lengths, self.masks))
        return {
            "detections": [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
        }

    def lines(self) -> list[str]:
        return [
            f"{score:.3f}  {name}  [{', '.join(f'{side:.1f}' for side in box)}]"
            for score, name, box in zip(self.scores, self.names, self.boxes, strict=True)
        ] or ["nothing found"]
