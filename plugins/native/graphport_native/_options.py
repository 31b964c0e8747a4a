from graphport.plugin import Options, option


class NativeOptions(Options):
    native_target: str | None = option(
        None,
        "What the library is for: x86_64 or aarch64, on Linux. For an old glibc, write it as "
        "aarch64-linux-gnu.2.28. Default: this machine.",
        metavar="TARGET",
        pattern=r"^(x86_64|aarch64)(-linux-(gnu\.2\.\d+|musl))?$",
    )


class KernelOptions(Options):
    commands = ("load", "run", "verify", "eval")

    native_kernels: str | None = option(
        None, "The instruction set to run on, such as avx2. Default: the fastest.", metavar="NAME"
    )
