import re

from tests.support.commands import oellm, refusal, run


def test_the_demo_learns_and_says_where_it_ran(tmp_path):
    result = oellm("demo", "--no-image", "--steps=20", cwd=tmp_path)
    first, last = map(float, re.search(r"fell from ([\d.]+) to ([\d.]+) ", result.stdout).groups())
    assert last < first - 2
    assert "without an image" in result.stderr
    suggested = [line for line in result.stdout.splitlines() if "  # " in line]
    assert len(suggested) == 3
    for line in suggested:
        run(["bash", "-c", line.replace(" train ", " check ")], cwd=tmp_path)


def test_the_demo_overwrites_only_itself(tmp_path):
    (tmp_path / "demo/run").mkdir(parents=True)
    assert "another --output" in refusal("demo", cwd=tmp_path)
