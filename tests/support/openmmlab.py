"""Checkpoints of OpenMMLab's stock configs, with seeded weights."""

from pathlib import Path

import torch

from graphport_openmmlab._stack import import_codebase
from support import seeding

_USUAL_TASKS = {
    "mmdet": "detection",
    "mmyolo": "detection",
    "mmpretrain": "classification",
    "mmseg": "semantic-segmentation",
}


def stock_config(codebase, config):
    """The path of a config in the installed wheel."""
    return Path(import_codebase(codebase).__file__).parent / ".mim" / "configs" / config


def seeded_checkpoint(path, codebase, config, overrides=None, task=None, stock_limits=False):
    """Write a checkpoint as mmengine does. ``overrides`` has dotted keys, as --cfg-options does."""
    file = stock_config(codebase, config)
    from mmengine import MODELS, Config, DefaultScope
    from mmengine.model import revert_sync_batchnorm

    settings = Config.fromfile(file)
    if not stock_limits:
        _fewer_candidates(settings.model)
    settings.merge_from_dict(overrides or {})
    text = settings.pretty_text
    with torch.random.fork_rng(), torch.no_grad(), DefaultScope.overwrite_default_scope(codebase):
        torch.manual_seed(0)
        if "data_preprocessor" in settings:
            settings.model.setdefault("data_preprocessor", settings.data_preprocessor)
        seeder = seeding.of_task(task or _USUAL_TASKS[codebase])
        offline = getattr(seeder, "offline", lambda settings: settings)
        model = revert_sync_batchnorm(MODELS.build(offline(settings.model)))
        model.eval()
        seeding.initialise(model)
        meta = {"cfg": text, "dataset_meta": seeder.fit(model)}
    torch.save({"meta": meta, "state_dict": model.state_dict()}, path)
    return path


def _fewer_candidates(model):
    """Stock limits make heads that work on each candidate take minutes on a CPU."""
    own = model.get("cfg", model).get("test_cfg") or {}
    if "rpn" in own:
        own["rpn"]["max_per_img"], own["rcnn"]["max_per_img"] = 100, 20
    elif "panoptic_on" in own:  # seeded queries have like masks, and would all lose their contest
        own.update(iou_thr=0.1, object_mask_thr=0.3)
    elif model.get("as_two_stage"):
        model["num_queries"] = 100
    elif own.get("nms", {}).get("type") == "nms_rotated":
        own["nms_pre"] = 100
    elif "mask_thr" in own or "mask_thr_binary" in own:
        own["max_per_img"] = 20
