from kit import hook_reference


def test_the_page_is_current():
    page = hook_reference.PAGE.read_text(encoding="utf-8")
    assert page == hook_reference.page(), "nox -s docs writes it anew"
    assert "| `open` | `Callable[[Artifact, Request], Runner]` | Loads its files" in page
