from graphport.plugin import Options, option


class QnnOptions(Options):
    qnn_soc: int = option(
        57,
        "Qualcomm's number for the chip: 43 is Snapdragon 8 Gen 2, 57 is 8 Gen 3, 69 is 8 Elite, "
        "and 60 is X Elite.",
        metavar="N",
        ge=1,
    )
