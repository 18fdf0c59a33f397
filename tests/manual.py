"""Follows a page of the manual as a reader would. `python -m tests.manual [PAGE...]` refreshes the pages' outputs.

| A block marked | Is |
| `console` | commands after `$ `, each with some lines of its output. `...` stands for the lines that are left out |
| `sh` | commands without their output |
| `python`, `output` | code, and what it prints |
| `py` | code that needs PyTorch, or that is quoted from an example |
| `yaml` | a config. If its first line is `# NAME`, it is saved under that name |
| `bash` | commands that need the cloud or a download, whose arguments are only parsed |
"""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.manual_data import REAL
from tests.support import COMMAND, ROOT

DOCS = ROOT / "docs"
BLOCK = re.compile(r"^ *```(\w+)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
FOLDER = "/data"  # as the pages show the folder that they are followed in


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(page.read_text()) if language in languages]


def in_a_process(arguments):
    done = subprocess.run([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def follow(page, scanshard=in_a_process, compare=True):
    """Runs the page in the working folder. Returns its text, with the lines that it shows as they came out now."""
    names, printed = {}, io.StringIO()

    def run(line):
        program, *arguments = shlex.split(line, comments=True)
        return (
            scanshard(arguments)
            if program == "scanshard"
            else subprocess.check_output([program, *arguments], text=True)
        )

    def refreshed(shown, output):
        return "".join(f"{line}\n" for line in matching(shown, output.replace(os.getcwd(), FOLDER))) if compare else ""

    def step(block):
        language, text = block.groups()
        if language == "sh":
            for line in text.splitlines():
                run(line)
        elif language == "console":
            turns = [turn.splitlines() for turn in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
            return block[0].replace(text, "".join(f"$ {line}\n{refreshed(shown, run(line))}" for line, *shown in turns))
        elif language == "python":
            printed.seek(printed.truncate(0))
            with contextlib.redirect_stdout(printed):
                exec(text, names)
        elif language == "output":
            return block[0].replace(text, refreshed(text.splitlines(), printed.getvalue()))
        elif language == "yaml" and (named := re.match(r"# (\S+)\n", text)):
            Path(named[1]).write_text(text.replace("DIGEST", "0" * 64))
        return block[0]

    return BLOCK.sub(step, page.read_text()), names


def matching(shown, output):
    """Yields the line of the output that each shown line stands for. Its numbers may differ, and `*` is any text."""
    lines = iter(output.splitlines())
    for line in shown:
        wanted = re.escape(re.sub(r"-[0-9a-f]{8}\b", "-*", line))  # a model's name ends in a hash of its weights
        pattern = re.sub(r"\d[\d,]*(\\\.\d+)?(e\\-\d+)?", r"[\\d,.e-]+", wanted).replace(r"\*", ".*")
        pattern = re.sub(r"(?<=\+)\\ (s|min)\b", " (s|min)", pattern)
        found = line if line == "..." else next((each for each in lines if re.fullmatch(pattern, each)), None)
        assert found is not None, f"No line like\n{line}\nis left in\n{output}"
        yield found


if __name__ == "__main__":
    for name in sys.argv[1:] or REAL:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            REAL[name](Path(os.environ["SCANSHARD_TEST_DATA"]))
            (DOCS / f"{name}.md").write_text(follow(DOCS / f"{name}.md")[0])
