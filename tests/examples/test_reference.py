"""The generated reference pages agree with the code."""

import runpy

from harness import PROJECT

GENERATOR = "docs/generate_reference.py"


def test_the_reference_is_up_to_date():
    for page, text in runpy.run_path(PROJECT / GENERATOR)["pages"]().items():
        remedy = f"{page.name} is out of date. Run `python {GENERATOR}`, and commit the result."
        assert page.read_text(encoding="utf-8") == text, remedy
