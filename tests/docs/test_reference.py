"""The generated reference pages."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def generator():
    """The global names of the generator script."""
    return runpy.run_path(str(ROOT / "tools/generate_reference.py"))


@pytest.mark.parametrize("file_name", ["commands.md", "settings.md", "python-api.md"])
def test_committed_page_is_current(generator, file_name):
    expected_text = generator["PAGE_RENDERERS"][file_name]()
    committed_text = (ROOT / "docs/reference" / file_name).read_text(encoding="utf-8")
    assert committed_text == expected_text, f"docs/reference/{file_name} is out of date. Run `make docs`."


def test_docstring_sections_become_markdown(generator):
    def scale_reward(reward, factor):
        """Scales a reward.

        Args:
            reward: The reward of
                one event.
            factor: The multiplier.

        Returns:
            The scaled
            reward.
        """

    assert generator["format_docstring"](scale_reward).splitlines() == [
        "Scales a reward.",
        "",
        "**Args:**",
        "",
        "- `reward`: The reward of one event.",
        "- `factor`: The multiplier.",
        "",
        "**Returns:** The scaled reward.",
    ]
