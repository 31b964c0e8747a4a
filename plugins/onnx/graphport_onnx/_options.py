from graphport.plugin import Options, option


class SimplifyOptions(Options):
    simplify: bool = option(True, "Simplify the network with onnxsim.")
