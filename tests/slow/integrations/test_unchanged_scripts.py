"""Scripts with no Potluck in them, under its launchers, against one plain process."""

from pathlib import Path

import pytest
import torch
from scenarios import unchanged_trainers
from support import churn
from support.processes import free_port, posix_only

SCRIPT = unchanged_trainers.__file__


def assert_like_one_process(name, *files, as_in=None):
    expected = getattr(unchanged_trainers, as_in or name)()
    for file in files:
        torch.testing.assert_close(torch.load(file)[name], expected, atol=1e-6, rtol=0)


@pytest.mark.preloads("transformers")
def test_trl_and_sentence_transformers_in_a_pool_with_unequal_shares_and_no_shared_disk(shell):
    names = "sft", "dpo", "in_batch_negatives", "gathered_by_the_library_and_nested", "cached_negatives"
    names += "the_best_model", "a_subclass_with_its_own_step"
    host, invite = shell.elsewhere("host").host("--shares", "3,1", "--sync", "exact", SCRIPT, *names)
    shell.elsewhere("guest").join(invite, SCRIPT, *names).succeeds()
    host.succeeds()
    for name in names:
        assert_like_one_process(name, "host/rank0.pt", "guest/rank1.pt")
    assert not list(Path("guest").rglob("checkpoint-*"))
    assert list(Path("host/saved").glob("checkpoint-*/rng_state_1.pth"))
    assert host.err.count("potluck: this SFTTrainer runs on Potluck.") == 1
    assert "Accelerate runs" not in host.err and "whole batch" not in host.err and "differs" not in host.err


@pytest.mark.preloads("transformers")
def test_trl_goes_on_after_a_joiners_death(shell):
    _, steps = churn.endure(shell, SCRIPT, "sft_through_churn", options=("--sync", "exact"))
    assert [step for step, _ in steps] == list(range(1, 13))
    assert_like_one_process("sft_through_churn", "rank0.pt", "second/rank1.pt")


@posix_only
@pytest.mark.preloads("transformers")
def test_ctrl_c_writes_the_trainers_checkpoint_and_it_resumes(shell):
    launch = "launch", "--cpu", "--virtual", 2, SCRIPT
    first = shell.potluck(*launch, "sft_interrupted").fails()
    assert first.popen.returncode == 130 and "Traceback" not in first.err
    assert "stopped on request, and saved step 5 as tuned/checkpoint-5" in first.err.splitlines()[-1]
    assert [path.name for path in Path("tuned").glob("checkpoint-*")] == ["checkpoint-5"]
    shell.potluck(*launch, "sft_resumed").succeeds()
    assert_like_one_process("sft_resumed", "rank0.pt", as_in="sft")


@pytest.mark.preloads("transformers")
def test_a_trainer_that_counts_on_equal_shares_stays_on_accelerate(shell):
    source = """
        import transformers
        from scenarios.with_trainer import arguments, classifier
        (args := arguments()).num_generations = 4
        print(type(transformers.Trainer(classifier(), args).accelerator).__module__)
    """
    process = shell.potluck("launch", "--cpu", shell.script(source)).succeeds()
    assert process.out == "accelerate.accelerator\n"
    assert "this Trainer stays on Accelerate: it compares groups" in process.err


FOR_TORCHRUN = """
    import os, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(5, 3).double()).square().mean().backward()
        optimizer.step()
    dist.all_gather_object(names := [None, None], f"rank {rank}", dist.new_group(backend="gloo"))
    dist.barrier()
    if rank == 0:
        print(names, "MASTER_ADDR" in os.environ, [round(value, 12) for value in model.module.bias.tolist()])
    dist.destroy_process_group()
"""


def test_a_script_for_torchrun_runs_in_a_pool(shell):
    script, address = shell.script(FOR_TORCHRUN), ("--master-addr", "127.0.0.1", "--master-port", free_port())
    expected = shell.python("-m", "torch.distributed.run", "--nproc-per-node", 2, *address, script).succeeds().out
    host, invite = shell.host(script)
    shell.join(invite, script).succeeds()
    assert host.succeeds().out.splitlines()[-1] == expected.splitlines()[-1]
    assert "['rank 0', 'rank 1'] True" in expected and "Traceback" not in host.err
