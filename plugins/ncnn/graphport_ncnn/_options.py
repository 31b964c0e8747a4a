from graphport.plugin import Options, option


class NcnnOptions(Options):
    ncnn_graph_names: bool = option(
        False, "Name ncnn's inputs and outputs as the graph does, and not in0 and out0."
    )
