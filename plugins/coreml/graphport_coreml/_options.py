from typing import Literal

from graphport.plugin import Options, option


class CoreMlOptions(Options):
    coreml_target: Literal["iOS16", "iOS17", "iOS18"] = option(
        "iOS16", "The oldest system that must run the model. iOS 16 goes with macOS 13."
    )
