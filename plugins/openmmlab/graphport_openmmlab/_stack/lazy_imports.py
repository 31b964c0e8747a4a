"""What the libraries import for training, metrics and drawing, which the command line puts off."""

_MATCHING = (
    "scipy.optimize:linear_sum_assignment",
    "scipy.sparse:csr_matrix",
    "scipy.sparse.csgraph:maximum_bipartite_matching",
)

LAZY_IMPORTS = {
    "mmengine": (  # each brings most of torch.distributed, and sympy
        "mmengine._strategy.fsdp:FSDPStrategy",
        "mmengine.model.wrappers.fully_sharded_distributed:MMFullyShardedDataParallel",
        "mmengine.optim.optimizer.zero_optimizer:ZeroRedundancyOptimizer",
    ),
    "mmdet": (
        *_MATCHING,
        "matplotlib.patches:Rectangle",
        "matplotlib.pyplot",
        "scipy.linalg",
        "seaborn",
        "shapely.geometry",
        "skimage",
        "sklearn.gaussian_process:GaussianProcessRegressor",
        "sklearn.gaussian_process.kernels:RBF",
        "sklearn.mixture",
    ),
    "mmocr": (*_MATCHING, "scipy.io:loadmat", "scipy.special:comb"),
    "mmpose": ("matplotlib.pyplot", "scipy.io:loadmat", "scipy.stats:truncnorm"),
    "mmpretrain": ("scipy.interpolate",),
    "mmseg": (
        *_MATCHING,
        "scipy.interpolate",
        "scipy.ndimage:distance_transform_edt",
        "scipy.ndimage:gaussian_filter",
        "timm",
    ),
}
