from graphport.plugin import Options, option


class DaskOptions(Options):
    commands = ("batch",)

    scheduler: str | None = option(
        None,
        "Address of a Dask scheduler, such as tcp://host:8786. Default: a cluster on this machine.",
        metavar="ADDRESS",
    )
    worker_wait: float = option(
        60,
        "How long jobs wait while the cluster has no worker that could take them.",
        metavar="SECONDS",
        gt=0,
    )
