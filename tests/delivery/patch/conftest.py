import pytest
from support.commands import git, run, write


@pytest.fixture
def patched(tmp_path, monkeypatch, capsysbinary):
    """Write files to a new repository, run `diff` there, and apply what it prints."""
    monkeypatch.chdir(tmp_path)
    git(tmp_path, "init", "-q")

    def apply(files, *arguments):
        write(tmp_path, files)
        result = run(capsysbinary, "diff", *arguments)
        if result.out:
            git(tmp_path, "apply", input=result.out.encode(errors="surrogateescape"))
        return result

    return apply
