"""Those with fixed shapes decline four graphs: two with dynamic axes, top-k, and NMS."""

from graphport.testing import BackendSuite


class TestNcnn(BackendSuite):
    backend = "ncnn"


class TestMnn(BackendSuite):
    backend = "mnn"


class TestLiteRt(BackendSuite):
    backend = "litert"


class TestExecuTorch(BackendSuite):
    backend = "executorch"


class TestCoreMl(BackendSuite):
    backend = "coreml"


class TestQnn(BackendSuite):
    backend = "qnn"


class TestRknn(BackendSuite):
    backend = "rknn"
