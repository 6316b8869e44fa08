"""What a resume overrules is named, and weights that have gone bad never push out the last good ones."""

import copy
import gc
from pathlib import Path

import pytest
import torch
from scenarios.parts import mlp

import potluck


def start(decay=0.01, length=10):
    run, model = potluck.Run(checkpoint_dir="saved", checkpoint_keep=2), mlp()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay)
    run.prepare(model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length))
    return run, model


def test_each_setting_that_the_checkpoint_overrules_is_named(capsys):
    start()[0].save("saved")
    start()
    assert "goes on as in" not in capsys.readouterr().err
    start(decay=0.1, length=20)[0].save("saved")
    said = capsys.readouterr().err
    assert "weight_decay is 0.01, not 0.1" in said and "T_max is 10, not 20" in said
    start(length=20)
    assert "T_max is 10, not 20" in capsys.readouterr().err


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("replaces_another", [False, True])
def test_a_late_copy_that_changes_is_found_and_the_heap_is_searched_only_for_new_layers(
    capsys, monkeypatch, replaces_another, changes
):
    run, model = start()
    average = copy.deepcopy(model) if replaces_another else None
    gc.collect()
    run.save("saved")
    average = copy.deepcopy(model)
    run.save("saved")
    average[0].weight.data += changes
    monkeypatch.delattr(gc, "get_objects")
    run.save("saved")
    run.save("saved")
    assert ("changes in training but was never prepared" in capsys.readouterr().err) == changes


@pytest.mark.parametrize(("value", "kept"), [(torch.nan, [2, 5, 6]), (-torch.inf, [5, 6])])
def test_the_last_checkpoint_without_nan_is_never_pruned(capsys, value, kept):
    run, model = start()
    for number in range(1, 7):
        if number == 3:
            model[0].weight.data[2, 1] = value
        run.save("saved")
    assert sorted(int(path.name[:6]) for path in Path("saved").iterdir()) == kept
    assert capsys.readouterr().err.count("hold NaN") == (2 in kept)
    start()
    assert ("To go on from 000002-step0" in capsys.readouterr().err) == (2 in kept)
