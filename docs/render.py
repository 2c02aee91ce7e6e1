"""Run the Python blocks of the given pages, and rewrite the output and picture after each.

A `text` block right after a Python block holds what that prints. An image right after either is
the figure that it draws.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

EXAMPLE = re.compile(
    r"^```python\n(?P<code>(?:(?!^```).)*)^```\n"
    r"(?P<output>\n```text\n(?:(?!^```).)*^```\n)?"
    r"(?P<picture>\n!\[[^\]]*\]\((?P<path>[^)]+)\))?",
    re.MULTILINE | re.DOTALL,
)


def render(page):
    names = {"__name__": "__main__"}

    def run(example):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example["code"], names)
        if example["picture"] and plt.get_fignums():
            plt.savefig(page.parent / example["path"], dpi=80)
        plt.close("all")
        output = f"\n```text\n{printed.getvalue()}```\n" if example["output"] else ""
        return f"```python\n{example['code']}```\n{output}{example['picture'] or ''}"

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        page.write_text(EXAMPLE.sub(run, page.read_text()))


if __name__ == "__main__":
    plt.switch_backend("agg")
    for name in sys.argv[1:]:
        render(Path(name).resolve())
