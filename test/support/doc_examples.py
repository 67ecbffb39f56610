"""Extracts the examples from the docs, and runs shell examples on small inputs."""

import re
import shlex
import shutil
import subprocess
from glob import glob
from typing import NamedTuple

from markdown_it import MarkdownIt

from support.cli import run_cli
from support.paths import REPOSITORY_ROOT

PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])
# The values of `<!-- requires: ... -->`. Such an example is checked for syntax, but not run.
REQUIREMENTS = {"cluster", "display", "download", "gpu", "hours", "root", "ros2"}
# Options that shorten a command with all of the key's words. An option's last occurrence wins.
SHORTENING_OPTIONS = {
    ("train",): "--steps 2",
    ("train", "v3b"): "--batch 1 --depth 2",
    ("search",): "--trials 1 --crops 2",
    ("infer", "v3b"): "--bounds -2 -2 5 2 2 5.25",
}
MAX_SHELL_DURATION_S = 600


class Example(NamedTuple):
    language: str
    code: str
    location: str
    requirement: str | None


def read_examples(page):
    """Return the fenced code blocks of a Markdown file, except `text` blocks."""
    tokens = MarkdownIt().parse(page.read_text())
    examples = []
    for previous, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "fence" and token.info in ("python", "sh"):
            marker = previous and re.fullmatch(r"<!-- requires: (\w+) -->\n", previous.content)
            location = f"{page.name}:{token.map[0] + 1}"
            examples.append(Example(token.info, token.content, location, marker and marker[1]))
    return examples


def split_commands(script):
    """Return the commands of a shell script. A here-document stays with its command."""
    pattern = r"^(?:.*<<'EOF'\n(?:.*\n)*?EOF|.+)$"
    return re.findall(pattern, script.replace("\\\n", " "), re.MULTILINE)


def split_words(command):
    """Return the words of a command's first line, with wildcards expanded."""
    words = shlex.split(command.partition("\n")[0], comments=True)
    return [match for word in words for match in sorted(glob(word)) or [word]]  # noqa: PTH207


def shorten_arguments(arguments):
    """Return the arguments of `deep-forest` for a run of a few steps."""
    options = [value for key, value in SHORTENING_OPTIONS.items() if set(key) <= set(arguments)]
    return [*arguments, *" ".join(options).split()]


def check_launch_arguments(launch_file, arguments):
    """Check that a launch file exists and, if `ros2` is installed, that it takes `arguments`."""
    path = REPOSITORY_ROOT / "launch" / launch_file
    assert path.is_file()
    if shutil.which("ros2"):
        output = subprocess.check_output(["ros2", "launch", path, "--show-args"], text=True)
        for argument in arguments:
            assert f"'{argument.partition(':=')[0]}':" in output


def run_shell_command(command):
    """Run one command of an example in the current directory, and assert that it succeeds."""
    match split_words(command):
        case ["deep-forest", *arguments]:
            # In this process, so that the test's limits on the size of scenes apply.
            result = run_cli(*shorten_arguments(arguments))
        case ["ros2", "launch", "deep_forest", launch_file, *arguments]:
            check_launch_arguments(launch_file, arguments)
            return
        case ["make", *targets]:  # these targets run this test
            result = _run_process(["make", "--dry-run", "-C", REPOSITORY_ROOT, *targets])
        case ["torchrun", *arguments]:
            index = arguments.index("deep_forest_cli") + 1
            words = ["torchrun", *arguments[:index], *shorten_arguments(arguments[index:])]
            result = _run_process(words)
        case _:
            result = _run_process(["bash", "-euc", command])
    assert result.returncode == 0, f"{command}\n{result.stderr}"


def _run_process(words):
    return subprocess.run(words, capture_output=True, text=True, timeout=MAX_SHELL_DURATION_S)
