"""The shipped tables cover the installed Ultralytics, and `add-code` adds a fork to the user's."""

import shutil
from pathlib import Path

import pytest
import ultralytics
from click.testing import CliRunner
from ultralytics.nn.modules import block

from tests.support import reasons
from yolo11_fast import accelerate
from yolo11_fast.cli import main
from yolo11_fast.guard.recognise import Reading
from yolo11_fast.guard.table import known_code
from yolo11_fast.verify.known_code import all_roles


@pytest.mark.both_versions
@pytest.mark.parametrize("role", all_roles(), ids=lambda role: role.name)
def test_the_table_has_this_release_with_the_facts_that_its_probe_finds(role):
    """If this fails, the table must be made again: docs/known-code.md says how."""
    for holder, owner in {Reading.holder_of(owner): owner for owner in role.examples([])}.items():
        verdict, tested = role.test(owner), known_code(role.table)[role.name].tested
        assert verdict, verdict
        assert tested[Reading(role, holder).fingerprint][1] == verdict.facts


class Reworded(block.Bottleneck):
    def forward(self, x):
        y = self.cv2(self.cv1(x))
        return y + x if self.add else y


def test_add_code_shows_what_is_new_in_a_fork_and_adds_what_agrees(tmp_path, monkeypatch, device):
    monkeypatch.setenv("YOLO11_FAST_KNOWN_CODE", str(table := tmp_path / "mine.json"))
    fork = shutil.copytree(Path(ultralytics.__file__).parent, tmp_path / "fork" / "ultralytics")
    with (fork / "nn" / "modules" / "block.py").open("a") as file:
        file.write(
            "\ndef forward(self, x):\n    z = self.cv2(self.cv1(x))\n    return z + x if self.add else z\n"
            "Bottleneck.forward = forward\n"
            "def forward(self, x):\n    return self.cv2(torch.cat([self.cv1(x)] * 4, 1))\n"
            "SPPF.forward = forward\n"
        )
    command = ["add-code", str(fork), "--only", "modules"]
    declined = CliRunner().invoke(main, command, input="n\n")
    assert "return z + x if self.add else z" in declined.output and declined.output.count("New: ") == 1
    assert "SPPF is not added, because the fused form disagreed with stock in its output" in declined.output
    assert not table.exists() and reasons(accelerate(Reworded(8, 8).to(device)), "norm: Reworded") != {None}
    assert CliRunner().invoke(main, command, input="y\n").exit_code == 0
    assert reasons(accelerate(Reworded(8, 8).to(device)), "norm: Reworded") == {None}


def test_add_code_leaves_a_damaged_table_as_it_is_and_refuses_other_folders(tmp_path, monkeypatch):
    (table := tmp_path / "mine.json").write_text("{")
    monkeypatch.setenv("YOLO11_FAST_KNOWN_CODE", str(table))
    result = CliRunner().invoke(main, ["add-code", "--yes"])
    assert result.exit_code == 1 and f"{table} is damaged" in result.output and table.read_text() == "{"
    assert "has no package named ultralytics" in CliRunner().invoke(main, ["add-code", str(tmp_path)]).output
