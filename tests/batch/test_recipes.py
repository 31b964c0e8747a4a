"""Reading recipes: all that is wrong is refused before any work."""

import pytest

from graphport import RequestError, UnavailableError
from graphport.plugin import load_plugins
from graphport_batch._recipe import read_recipe

HEAD = 'source = "a.onnx"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", trusted=False):
        (file := tmp_path / "jobs.toml").write_bytes(text.encode(encoding))
        return read_recipe(file, load_plugins(), trusted=trusted)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_jobs_take_the_top_level_and_each_value_of_a_matrix(read, encoding, tmp_path):
    text = """
        output = "öut/{source}-{size}-{precision}"
        precision = "fp16"
        embed-preprocess = true
        [matrix]
        size = [320, "480x640"]
        [[jobs]]
        source = "models/a.pth"
        [[jobs]]
        source = "timm/b"
        size = 224
        backend = ["tensorrt"]
        matrix.precision = ["fp32", "int8"]
    """
    jobs = read(text.replace("\n", "\r\n"), encoding)
    assert [(job.output.name, job.needs_gpu) for job in jobs] == [
        ("a-320-fp16", False),
        ("a-480x640-fp16", False),
        ("b-224-fp32", True),
        ("b-224-int8", True),
    ]
    assert jobs[0].output.parent == tmp_path / "öut"
    assert jobs[1].options == {"precision": "fp16", "embed_preprocess": True, "size": "480x640"}


def test_with_no_output_a_folder_is_named_after_what_varies(read):
    assert [job.name for job in read(HEAD)] == ["a-bundle"]
    assert [job.name for job in read(HEAD + "matrix.opset = [13, 17]")] == [
        "a-13-bundle",
        "a-17-bundle",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "sise = 3", r"line 2 \(sise\).*\n.*valid key is size"),
        (HEAD + "[[jobs]]\n[[jobs]]\n\nprecison = 1", r"line 5 \(job 2, precison\).*\n.*precision"),
        (HEAD + "[matrix]\nbach = [1]", r"line 3 \(matrix.bach\).*\n.*is batch"),
        (HEAD + "[[job]]", "valid key is jobs"),
        (HEAD + "no_verify = true", "verify = false"),
        (HEAD + 'verify = "no"', r"line 2 \(verify\).*true or false"),
        (HEAD + "max_drop = true", "give a number"),
        (HEAD + 'opset = "17"', "with no quotes"),
        (HEAD + "size = 2026-01-01", "a text, a number or a list"),
        (HEAD + 'opset = 17\nprecision = "fp8"', r"(?s)line 3 \(precision\).*'fp32'"),
        (HEAD + 'backend = "onnxruntme"', r"line 2(.|\n)*Did you mean onnxruntime"),
        (HEAD + "[matrix]\nsize = 640", "a list of values"),
        (HEAD + "size = 1\nmatrix.size = [2]", "set twice"),
        (HEAD + 'output = "{size}"', r"sets nothing for \{size\}"),
        (HEAD + "example_inputs = 1", "no such key"),
        (HEAD + "trust_config = true", "--trust-recipe"),
        ("source = 3", "a text in quotes"),
        ("[[jobs]]\nsize = 3", r"job 1, source\): it is missing"),
        ('source = "C:\\models"', "not valid TOML.*line 1"),
        (HEAD + 'output = "o"\nmatrix.size = [1, 2]', "Job 1 writes o twice"),
        (HEAD + '[[jobs]]\noutput = "o"\n[[jobs]]\noutput = "x/../O"', "Jobs 1 and 2 both"),
        (HEAD + '[[jobs]]\noutput = "o/p"\n[[jobs]]\noutput = "o"', "lies in the output of job 2"),
        (HEAD + '[[jobs]]\n[[jobs]]\nsource = "a-bundle"', "source a-bundle of job 2 lies in"),
        (HEAD + f"[matrix]\nsize = {[1] * 200}\nopset = {[11] * 200}", "more than 10000 jobs"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_recipe_is_refused_with_the_place(read, text, message):
    with pytest.raises(RequestError, match=message):
        read(text)


def test_trust_and_a_newer_format(read):
    assert read(HEAD + "trust_config = true", trusted=True)[0].options == {"trust_config": True}
    with pytest.raises(UnavailableError, match="format 2"):
        read(HEAD + "format_version = 2\nnew_key = 1")
