"""What an installation that is not editable holds."""

import tomllib
from fnmatch import fnmatch

from tests.support import ROOT

SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def test_every_file_of_the_package_is_shipped():
    files = [
        (".".join([package, *path.parent.relative_to(ROOT / folder).parts]), path.name)
        for package, folder in SETUP["package-dir"].items()
        for path in (ROOT / folder).rglob("[!.]*")
        if path.is_file() and path.suffix != ".pyc"
    ]
    assert {package for package, _ in files} == set(SETUP["packages"])
    patterns = ["*.py", *SETUP["package-data"]["*"]]
    assert [name for _, name in files if not any(fnmatch(name, pattern) for pattern in patterns)] == []
