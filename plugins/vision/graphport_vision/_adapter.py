"""The base adapters of tasks on images: samples, verification cases and showing results."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import cv2
import numpy as np
from PIL import Image

from graphport.plugin import (
    Adapter,
    Case,
    NetworkReference,
    Observation,
    Plan,
    Request,
    RequestError,
    Result,
    Tensors,
    ValidationSet,
    readable,
    track,
)
from graphport_onnx.inputs import InputOptions, Size, to_verify
from graphport_vision._description import LEEWAY, Array, Canvas, ImageModel, MapsTrace
from graphport_vision._drawing import PictureFolder, as_jpeg
from graphport_vision._files import (
    coco_names,
    find_images,
    labelled_data,
    locate,
    named_images,
    shipped_photos,
    validation_images,
)
from graphport_vision._images import read_image, read_picture
from graphport_vision._names import IMAGE_SIZES, INPUT, NORMALISED
from graphport_vision._options import (
    DrawOptions,
    FormOptions,
    LabelledOptions,
    RunSizeOptions,
    ShowOptions,
)
from graphport_vision._plan import (
    check_size,
    other_sizes,
    padded_size,
    sides_of,
    small_size,
    takes_image_sizes,
    usual_pixels,
)
from graphport_vision._preprocess import make_sample, normalise, own_size
from graphport_vision._video import Video, is_video
from graphport_vision._yolo_data import YoloData, is_yolo_data

Described = TypeVar("Described", bound=ImageModel)

_DEFAULT_MIN_SCORE = 0.3
_PICTURED = (3, 20)
_ON_A_PAGE = (800, 800)
_ROUNDING, _STRAY_SHARE = 8, 0.01
#: A fixed size of more pixels than this gets only a few of the photos.
_HUGE_INPUT, _FEW = 2**20, 2

#: As a share of a map's peak. Two values that are each within tolerance can close this lead.
TIE = 2e-4


class ImageAdapter(Adapter, Generic[Described]):
    """Base adapter of a task on images. It reads, resizes and draws them, and makes the cases.

    A subclass sets ``described``, and says what the outputs mean and how they are compared.

    Args:
        description: The plan's, which becomes ``self.model``.
        labels: The names of the classes.
        request: The options of the command.
    """

    item_name = "image"
    #: The class of the task's description.
    described: type[Described]

    def __init__(
        self, description: Mapping[str, Any], labels: Sequence[str], request: Request
    ) -> None:
        self.model = model = self.described.model_validate(description)
        self.labels = tuple(labels)
        self._request = request
        self._asked_size = self._checked_size(request.read(RunSizeOptions).size)
        self._show = request.read(ShowOptions)
        self._pictures: PictureFolder | None = None
        cut = getattr(getattr(model, "selection", None), "score_threshold", 0)
        if self._show.min_score and self._show.min_score < cut:  # 0 asks for all that there is
            raise RequestError(
                f"--min-score cannot be {self._show.min_score:g}: this bundle drops scores below "
                f"{cut:g}.",
                f"Convert the bundle again, with --score-threshold {self._show.min_score:g}.",
            )

    @abstractmethod
    def draw(self, picture: Image.Image, result: Any) -> None:
        """Draw a result, for ``run --draw`` and for the report.

        Args:
            picture: The original image, which is changed in place.
            result: What ``interpret`` or ``recorded_result`` gave.
        """

    @abstractmethod
    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Result:
        """What the source model makes of an image, as ``interpret`` would give it.

        Args:
            reference: The loader's ``Model.reference``.
            image: uint8 BGR pixels.
            sample: What ``prepare`` made of them.
        """

    @abstractmethod
    def recorded_result(self, record: Tensors) -> Any:
        """A result to draw in the report.

        Args:
            record: What one side of verification saw in the step "results".
        """

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        """The task's metrics by name, for ``eval``. By default there are none.

        Args:
            predict: Runs the model.
            images: The folder that ``--images`` names.
            annotations: The path that ``--annotations`` names.
        """
        return super().evaluate(predict)

    def read(self, path: Any) -> Array:
        return read_image(path, self.model.preprocess.exif_orientation)

    def frames(self, item: Any) -> Iterable[Array] | None:
        if isinstance(item, np.ndarray) and item.ndim == 4:
            return item
        return Video(Path(item)) if is_video(item) else None

    def examples(self) -> Sequence[Array]:
        return list(map(read_image, shipped_photos()))

    def prepare(self, item: Any) -> Tensors:
        return self._sample(self.read(item), self._asked_size)

    def feed(self, sample: Tensors) -> Tensors:
        feeds = {INPUT: self._graph_input(sample)}
        if takes_image_sizes(self.model):
            _, _, width, height = sample["content"]
            feeds[IMAGE_SIZES] = np.array([[height, width]], np.int32)
        return feeds

    def network_feed(self, sample: Tensors) -> Tensors:
        return {**self.feed(sample), INPUT: self.network_input(sample)}

    def network_input(self, sample: Tensors) -> Array:
        """The normalised image, float32 [1, channels, height, width].

        Args:
            sample: What ``prepare`` made.
        """
        return normalise(sample, self.model.preprocess)

    def item_for(self, feed: Tensors) -> Array:
        rule = self.model.preprocess
        levels = feed[INPUT][0].transpose(1, 2, 0) * np.array(rule.std) + np.array(rule.mean)
        if np.mean((levels < -_ROUNDING) | (levels > 255 + _ROUNDING)) > _STRAY_SHARE:
            raise RequestError(
                "The stored samples are not normalised as this model's inputs are: they "
                f"correspond to pixels from {levels.min():.0f} to {levels.max():.0f}.",
                "Make them with the `dataset` command, from this model.",
            )
        pixels: Array = levels.round().clip(0, 255).astype(np.uint8)
        return pixels[..., ::-1] if rule.color_order == "RGB" else pixels

    def user_inputs(self, request: Request, fallback: Sequence[ValidationSet]) -> Sequence[Path]:
        if labelled := labelled_data(request):
            return self.annotated(*labelled)
        if given := request.read(InputOptions).images:
            return named_images(given)
        return validation_images(fallback)

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        """The images that have labels. By default these are in a COCO file.

        Args:
            folder: The one that ``--images`` names.
            annotations: The path that ``--annotations`` names.
        """
        return list(locate(coco_names(annotations), folder, annotations).values())

    def find(self, paths: Sequence[Path]) -> Sequence[Path]:
        images = find_images(paths, or_videos=True)
        if folder := self._request.read(DrawOptions).draw:
            self._pictures = PictureFolder(folder, images)
        return list(images)

    def shown(self, result: Any) -> Any:
        """The part of a result that is listed and drawn.

        Args:
            result: It is shown whole unless it has a method ``above(score)``.
        """
        asked = self._show.min_score
        scored = hasattr(result, "above")
        return result.above(_DEFAULT_MIN_SCORE if asked is None else asked) if scored else result

    def filtered(self, result: Any) -> Any:
        return result if self._show.min_score is None else self.shown(result)

    def present(self, path: Path, result: Any, *, complete: bool) -> Result:
        if self._pictures:
            picture = read_picture(path, self.model.preprocess.exif_orientation)
            self._pictures.save(path, self._drawn(picture, result))
        return self._listed(result, complete)

    def present_frames(
        self, path: Path, results: Iterable[Any], *, complete: bool
    ) -> Iterator[Result]:
        if not self._pictures:
            yield from (self._listed(result, complete) for result in results)
            return
        # Decoded again, which costs little beside encoding, and keeps no frame waiting.
        with self._pictures.video(path) as video, closing(Video(path).pictures()) as pictures:
            for result, (picture, display) in zip(results, pictures, strict=False):
                video.add(self._drawn(picture, result), display)
                yield self._listed(result, complete)

    def _listed(self, result: Any, complete: bool) -> Result:
        whole = complete and self._show.min_score is None
        listed: Result = result if whole else self.shown(result)
        return listed

    def _drawn(self, picture: Image.Image, result: Any) -> Image.Image:
        self.draw(picture, self.shown(result))
        return picture

    def evaluate(self, predict: Callable[[Any], Any]) -> Mapping[str, float | int]:
        given = self._request.read(LabelledOptions)
        images, annotations = given.images, given.annotations
        if annotations and not images and is_yolo_data(annotations):
            images = YoloData.validation_images(annotations)
        if images is None or annotations is None:
            raise RequestError(
                "Scoring needs labelled images.", "Give both --images DIR and --annotations PATH."
            )
        if not images.is_dir():
            raise RequestError(f"There is no folder {images}.", "Check --images.")
        return self.score(Predict(predict, self.read), images, annotations)

    def cases(self, plan: Plan, request: Request) -> Sequence[Callable[[], Case]]:
        photos = shipped_photos()
        given = to_verify(named_images(request.read(InputOptions).images), request)
        own = [path for path, _ in readable(read_image, given)]
        small, sizes = small_size(self.model), other_sizes(self.model)
        few = small or usual_pixels(self.model) > _HUGE_INPUT
        items: dict[str, Any] = {photo.stem: photo for photo in photos[: _FEW if few else None]}
        items["blank"] = np.zeros((480, 640, 3), np.uint8)
        makers = [self._maker(name, item, small) for name, item in items.items()]
        if small:
            # Most faults show at any size, so the full one is kept for one case. It comes late,
            # as the first case that fails is the one in which the fault is sought.
            makers += [self._maker("mosaic", partial(self._mosaic, size), size) for size in sizes]
            makers.append(self._maker(photos[0].stem, photos[0], None))
        else:
            makers += [self._maker(p.stem, p, size) for size in sizes for p in photos[:_FEW]]
        return [*makers, *(self._maker(str(path), path, None, keep=False) for path in own)]

    def with_leeway(self, sample: Tensors, leeway: float) -> Tensors:
        return {**sample, LEEWAY: np.array(leeway)}

    def better_inputs(self) -> str:
        return "Give --images with typical images, in which the model finds something."

    def pictures(
        self, cases: Sequence[tuple[str, Tensors, Tensors, Tensors]]
    ) -> Sequence[tuple[str, bytes, bytes]]:
        photos = {photo.stem: photo for photo in shipped_photos()}
        return [
            (name, as_jpeg(self._picture(photo, source)), as_jpeg(self._picture(photo, model)))
            for name, _, source, model in cases
            if (photo := photos.get(name.partition(" at ")[0]))
        ]

    def picture(self, path: Path, result: Any) -> bytes | None:
        picture = read_picture(path, self.model.preprocess.exif_orientation)
        self.draw(picture, self.shown(result))
        picture.thumbnail(_ON_A_PAGE)
        return as_jpeg(picture)

    def fingerprint(self) -> Any:
        return self.model.model_dump(mode="json", exclude=set(FormOptions.model_fields))

    @property
    def taps(self) -> Sequence[str]:
        return (NORMALISED,) if self.model.embed_preprocess else ()

    def canvas(self, sample: Tensors) -> Canvas:
        """The size and padding that a loader's reference must pre-process for.

        Args:
            sample: What ``prepare`` made.
        """
        height, width = sample["pixels"].shape[:2]
        return Canvas((height, width), bool(sample["own_size"]), self.model.preprocess.pad_value)

    def observe_input(self, probed: Tensors | None, sample: Tensors) -> dict[str, Tensors]:
        """The first step of an observation: what the network itself was given.

        Args:
            probed: The probe's outputs, as ``observe`` got them.
            sample: What ``prepare`` made.
        """
        if not self.model.embed_preprocess:
            return {"preprocess": {INPUT: self.network_input(sample)}}
        order = -1 if self.model.preprocess.color_order == "RGB" else 1
        return {"preprocess": {INPUT: probed[NORMALISED][:, ::order]}} if probed else {}

    def _graph_input(self, sample: Tensors) -> Array:
        if not self.model.embed_preprocess:
            return self.network_input(sample)
        pixels, form = sample["pixels"][None], self.model.pixel_format
        if form == "bytes":
            return pixels
        planes = pixels.transpose(0, 3, 1, 2)[:, :: -1 if form == "planar-rgb" else 1]
        return np.ascontiguousarray(planes, np.float32)

    def _picture(self, photo: Path, record: Tensors) -> Image.Image:
        """With the best few results even if their scores are low, or it could show nothing."""
        picture, result = read_picture(photo), self.recorded_result(record)
        if hasattr(result, "above") and len(result):
            best = np.sort(result.scores)[::-1]
            fewest, most = (best[:count][-1] for count in _PICTURED)
            result = result.above(max(min(_DEFAULT_MIN_SCORE, fewest), most))
        self.draw(picture, result)
        return picture

    def _sample(self, image: Array, size: tuple[int, int] | None) -> Tensors:
        """With no size given: the image's own if the graph takes that, and else the usual one."""
        rule = self.model.preprocess
        if self.model.pad_to_stride:
            return make_sample(image, rule, size or padded_size(self.model, image.shape))
        own = own_size(image, rule)
        fits = own and all(
            side.takes(length) for side, length in zip(sides_of(self.model), own, strict=True)
        )
        return make_sample(image, rule, size or (None if fits else rule.size))

    def _maker(
        self, name: str, item: Any, size: tuple[int, int] | None, keep: bool = True
    ) -> Callable[[], Case]:
        """``item`` is what ``read`` takes, or a function that gives it."""

        def make() -> Case:
            return self._case(name, self.read(item() if callable(item) else item), size, keep)

        return _Maker(make, math.prod(size) / usual_pixels(self.model) if size else 1)

    def _case(self, name: str, image: Array, size: tuple[int, int] | None, keep: bool) -> Case:
        sample = self._sample(image, size)
        height, width = sample["pixels"].shape[:2]
        return Case(f"{name} at {height}x{width}", image, sample, keep)

    def _mosaic(self, size: tuple[int, int]) -> Array:
        """All photos in a row or a column, since one alone would leave a strip mostly padding."""
        photos, along = self.examples(), int(size[1] >= size[0])
        tile = [*size]
        tile[along] = math.ceil(size[along] / len(photos))
        tiles = [cv2.resize(each, tile[::-1], interpolation=cv2.INTER_AREA) for each in photos]
        return np.concatenate(tiles, along)

    def _checked_size(self, asked: Size | None) -> tuple[int, int] | None:
        if asked is None:
            return None
        height, width = sides_of(self.model)
        if not (
            asked.fixed and height.extent.covers(asked.height) and width.extent.covers(asked.width)
        ):
            raise RequestError(
                f"This bundle was made for size {self.model.size}, and cannot be run at {asked}.",
                "Give one size that it takes, or convert the source again with another --size.",
            )
        check_size(asked, self.model.preprocess.size, self.model.size_rule)
        return asked.height.low, asked.width.low


@dataclass(frozen=True)
class _Maker:
    make: Callable[[], Case]
    cost: float

    def __call__(self) -> Case:
        return self.make()


@dataclass(frozen=True)
class Predict:
    """A predictor to score, with the way in which its model reads files."""

    call: Callable[[Any], Any]
    read: Callable[[Path], Array]

    def __call__(self, item: Any) -> Any:
        return self.call(item)

    def each_image(self, paths: Sequence[Path]) -> Iterator[tuple[Path, Array]]:
        """Each file with its pixels, showing progress.

        Args:
            paths: The images. One that cannot be read is noted by name, and left out.
        """
        return readable(self.read, track(paths, "images"))


class MapsAdapter(ImageAdapter[Described]):
    """Base adapter for a ``MapsModel``. A subclass adds ``interpret``, ``record`` and ``compare``.

    A loader's reference is called with a BGR image and a ``Canvas``, and gives a ``MapsTrace``.
    """

    #: The outputs that are compared value by value.
    maps: Sequence[str]

    @abstractmethod
    def record(self, result: Any, maps: Tensors, sample: Tensors) -> Mapping[str, Array]:
        """A result as the arrays that ``compare`` and ``recorded_result`` read.

        Args:
            result: The source's, or what ``interpret`` gave.
            maps: The outputs that it came from, which show where rounding could tip a tie.
            sample: What ``prepare`` made.
        """

    @property
    def taps(self) -> Sequence[str]:
        return (*super().taps, *self.maps)

    @property
    def optional_steps(self) -> Sequence[str]:
        return ("results",)

    def source_result(self, reference: Any, image: Array, sample: Tensors) -> Any:
        return self.trace(reference, Case("", image, sample, keep=False)).result

    def trace(self, reference: Any, case: Case) -> MapsTrace:
        """Run the source on a case.

        Args:
            reference: The loader's, or a ``NetworkReference``.
            case: The image and its sample.
        """
        if isinstance(reference, NetworkReference):
            feeds = self.network_feed(case.sample)
            maps = reference.run(feeds)
            return MapsTrace(feeds[INPUT], maps, self.interpret(maps, case.sample))
        trace: MapsTrace = reference(case.item, self.canvas(case.sample))
        return trace

    def expect(self, reference: Any, case: Case) -> Observation:
        return self._expected(self.trace(reference, case), case.sample)

    def _expected(self, trace: MapsTrace, sample: Tensors) -> Observation:
        maps = {name: trace.maps[name] for name in self.maps}
        return Observation(
            {"preprocess": {INPUT: trace.input}, "network": maps},
            {"results": self.record(trace.result, trace.maps, sample)},
        )

    def observe(self, outputs: Tensors, probed: Tensors | None, sample: Tensors) -> Observation:
        tensors, inner = self.observe_input(probed, sample), probed or outputs
        if all(name in inner for name in self.maps):
            tensors["network"] = {name: inner[name] for name in self.maps}
        result = self.interpret(outputs, sample)
        return Observation(tensors, {"results": self.record(result, {**outputs, **inner}, sample)})
