"""Hugging Face's Trainer on several ranks, against the stock one in one process."""

import pytest
import torch
import transformers
from scenarios import with_trainer
from support import churn

from potluck.hardware.devices import describe

SCRIPT = with_trainer.__file__


def assert_like_one_process(function, *results, name=None):
    expected = function(transformers.Trainer)
    for result in results:
        torch.testing.assert_close(result[name or function.__name__], expected, atol=2e-5, rtol=1e-5)


@pytest.mark.versions
def test_virtual_devices_give_one_processs_result(shell):
    workers = shell.elsewhere("workers")
    launched = workers.potluck("launch", "--cpu", "--virtual", 2, "--stock-trainer", SCRIPT, "virtual").succeeds()
    ranks = [torch.load(f"workers/rank{rank}.pt") for rank in range(2)]
    assert_like_one_process(with_trainer.even_batches, *ranks, name="unchanged")
    for function in with_trainer.LIKE_ONE_PROCESS:
        assert_like_one_process(function, *ranks)
    assert ranks[0]["fp16"] == ("bf16" if describe(torch.device("cpu")).native_bf16 else "no")
    notes = [line for line in launched.err.splitlines() if line.startswith("potluck: ") and "shares now" not in line]
    assert len(notes) == 1
    assert "instead of fp16 on the CPU" in notes[0]


def test_a_pool_with_unequal_shares_and_no_shared_disk(shell):
    options = "--relay", shell.relay(), "--shares", "3,1", "--stock-trainer"
    host, invite = shell.elsewhere("host").host(*options, SCRIPT, "pool")
    shell.elsewhere("guest").join(invite, SCRIPT, "pool").succeeds()
    host.succeeds()
    ranks = torch.load("host/rank0.pt"), torch.load("guest/rank1.pt")
    assert_like_one_process(with_trainer.even_batches, *ranks, name="unchanged")
    assert "Accelerate runs this loop, so --shares has no effect" in host.err
    for function in with_trainer.LIKE_ONE_PROCESS:
        assert_like_one_process(function, *ranks)
    for sync in ("compressed", "local", "auto"):
        (method, loss, weights), (_, _, theirs) = (rank[sync] for rank in ranks)
        assert method == sync or (sync == "auto" and f"sync auto: {method}" in host.err)
        assert loss < 0.2
        torch.testing.assert_close(weights, theirs, atol=0, rtol=0)


@pytest.mark.preloads("transformers")
@pytest.mark.versions
@pytest.mark.parametrize(("name", "count"), [("through_churn", 12), ("regrouping", 16)])
def test_a_pool_that_loses_and_gains_a_machine_repeats_no_step(shell, name, count):
    """Only a script's first training goes on without a restart."""
    _, steps = churn.endure(shell, SCRIPT, name, options=("--sync", "exact"), restarts=name == "through_churn")
    assert [step for step, _ in steps] == list(range(1, count + 1))
    assert (steps[0][1], min(ranks for _, ranks in steps), steps[-1][1]) == (2, 1, 2)
    assert_like_one_process(getattr(with_trainer, name), torch.load("rank0.pt"), torch.load("second/rank1.pt"))


def test_what_it_cannot_do_names_the_alternative():
    from potluck.transformers import Trainer

    with pytest.raises(ValueError, match="Use group_by_length or random"):
        Trainer(with_trainer.classifier(), with_trainer.arguments(train_sampling_strategy="batch_rebalance"))


def test_forced_fp16_scales_the_loss_and_seq2seq_generates(tmp_path, capsys):
    from potluck.transformers import Seq2SeqTrainer

    def trained(Trainer):
        transformers.set_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=12, decoder_start_token_id=0, **sizes)
        )
        data = [{"input_ids": row["input_ids"], "labels": row["input_ids"][:2]} for row in with_trainer.labelled(16)]
        args = transformers.Seq2SeqTrainingArguments(
            "out", max_steps=30, learning_rate=0.02, predict_with_generate=True, generation_max_length=3, use_cpu=True
        )
        trainer = Trainer(model, args, train_dataset=data)
        return trainer, trainer.train().training_loss, trainer.predict(data).predictions

    _, plain_loss, plain_texts = trained(transformers.Seq2SeqTrainer)
    (tmp_path / "potluck.toml").write_text('precision = "fp16-forced"\ncheckpoint_dir = "unused"')
    trainer, loss, texts = trained(Seq2SeqTrainer)
    assert 1 < trainer.accelerator.scaler.get_scale() <= 2**16
    assert loss != plain_loss
    assert loss == pytest.approx(plain_loss, rel=0.2)
    assert texts.shape == plain_texts.shape
    assert "checkpoint_dir is set aside under potluck.transformers. Use save_strategy" in capsys.readouterr().err
