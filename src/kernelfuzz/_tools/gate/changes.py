"""Asks git what a change touches."""

import os
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kernelfuzz._core.errors import SetupError


@dataclass(frozen=True)
class Change:
    """Paths are absolute, with symlinks followed."""

    files: list[Path]  # all that git does not ignore, and those that the change deletes
    changed: list[Path]
    since: str  # in words


def _git(*words: str, unless: str) -> str:
    try:
        done = subprocess.run(["git", *words], capture_output=True, check=False)
    except OSError as error:
        raise SetupError(f"cannot run git: {error.strerror}") from error
    if done.returncode:
        said = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise SetupError(f"{unless} ({said})" if said else unless)
    return os.fsdecode(done.stdout).removesuffix("\n")


def _commit(ref: str, unless: str) -> str:
    return _git(
        "rev-parse", "-q", "--verify", "--end-of-options", f"{ref}^{{commit}}", unless=unless
    )


def head_seed() -> int:
    """The same on every machine that checks this commit, and again when a job is run again."""
    try:
        return int(_commit("HEAD", "there is no commit")[:8], 16)
    except SetupError:  # --all needs no repository
        return secrets.randbits(32)


def change_since(base: str) -> Change:
    """From where HEAD left `base` to the working tree, with files that are not committed yet."""
    top = Path(_git("rev-parse", "--show-toplevel", unless="--base needs a git repository"))

    def paths(*words: str) -> list[Path]:
        names = _git("-C", str(top), *words, unless="git cannot list the files").split("\0")
        return [Path(os.path.realpath(top / n)) for n in names if n and "__pycache__/" not in n]

    if _git("rev-parse", "--is-shallow-repository", unless="git fails") == "true":
        raise SetupError(
            "this is a shallow clone, so what changed cannot be told: run `git fetch --unshallow`, "
            "or check out with fetch-depth: 0"
        )
    commit = _commit(
        base, f"--base {base!r} is no commit, branch or tag here; has it been fetched?"
    )
    fork = _git("merge-base", commit, "HEAD", unless=f"{base} and HEAD have no common history")
    changed = paths("diff", "--name-only", "--no-renames", "--no-relative", "-z", fork, "--")
    changed += paths("ls-files", "-z", "--others", "--exclude-standard")
    return Change([*paths("ls-files", "-z"), *changed], changed, f"{base} ({fork[:7]})")
