from graphport.plugin import Options, option


class ResizeOptions(Options):
    stretch: bool = option(
        False, "Stretch images to the input size, as mmdeploy does, instead of keeping their ratio."
    )
