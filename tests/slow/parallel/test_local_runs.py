"""Local sync between processes: what waits, what travels, and what is said. Order is checked, never time."""

import csv
import json
import re
import textwrap

import pytest
import torch
from support.processes import needs_fake_device, posix_only

START = """
import json, os, signal, sys, time, potluck
from pathlib import Path
from scenarios.parts import *
from support.processes import wait_until
"""


def launch(shell, source, *options, ranks=2):
    script = shell.script(START + textwrap.dedent(source))
    return shell.potluck("launch", "--cpu", "--virtual", ranks, "--no-progress", *options, script)


@pytest.mark.parametrize("link", [[], ["--link", "4mbit,20ms"]])
def test_steps_and_logs_wait_for_no_slower_rank_and_the_means_are_weighted(shell, link):
    source = """
        run, model = potluck.Run(sync="local"), mlp()
        model, optimizer, loader = run.prepare(model, sgd(model), batches(1280, 8))
        for batch in loader:
            run.backward(squared_error(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            many = {str(number): number * run.rank for number in range(50)}
            run.log({"rank": torch.tensor(run.rank), "same": run.step, "text": "a", "many": many}, mean=True)
            run.log({"counted": run.rank}, mean=True, count=1 + 2 * run.rank)
            run.log({"plain": run.rank})
            Path(f"{run.rank}-{run.step}").touch()
            for ahead, step in enumerate([30, 140]):
                if run.step == step and run.rank != ahead:
                    wait_until(Path(f"{ahead}-{step + 6}").exists, 30)
    """
    lines = list(map(json.loads, launch(shell, source, "--shares", "3,1", *link).succeeds().out.splitlines()))
    many = {f"many/{number}": number / 4 for number in range(50)}
    assert lines == [
        {"step": step, **values}
        for step in range(1, 161)
        for values in [{"rank": 0.25, "same": step, "text": "a", **many}, {"counted": 0.75}, {"plain": 0}]
    ]


RUNNING_AHEAD = """
        def let_the_other_run_ahead(step):
            rank = int(os.environ["RANK"])
            Path(f"{rank}-{step}").touch()
            if step == 30 + 15 * rank:
                wait_until(Path(f"{1 - rank}-{step + 6}").exists, 30)
"""


@pytest.mark.preloads("transformers")
def test_trainer_logs_every_steps_mean_loss_without_waiting(shell):
    source = """
        from potluck.transformers import Trainer
        from scenarios.with_trainer import arguments, classifier, labelled, transformers
        class Waiting(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                let_the_other_run_ahead(state.global_step)
        # At this rate the weights stay as they are, so the losses are those of one process.
        trainer = Trainer(classifier(), arguments(learning_rate=0.0, num_train_epochs=1), train_dataset=labelled(480))
        trainer.add_callback(Waiting())
        loss = trainer.train().training_loss
        if trainer.is_world_process_zero():
            lines = [[line["step"], line["loss"]] for line in trainer.state.log_history if "loss" in line]
            torch.save((torch.tensor(lines), loss), f"{os.environ['WORLD_SIZE']}.pt")
    """
    launch(shell, RUNNING_AHEAD + source, "--sync", "local", "--link", "20mbit,20ms").succeeds()
    launch(shell, "        let_the_other_run_ahead = int" + source, ranks=1).succeeds()
    assert torch.load("2.pt")[0][:, 0].tolist() == list(range(1, 61))
    torch.testing.assert_close(torch.load("2.pt"), torch.load("1.pt"), atol=2e-4, rtol=0)


@pytest.mark.preloads("lightning")
def test_lightning_logs_every_step_without_waiting(shell):
    source = """
        from potluck.lightning import PotluckStrategy
        from scenarios.with_lightning import Net, lightning, trainer_with
        class Waiting(Net):
            def training_step(self, batch):
                self.log("step's loss", loss := super().training_step(batch), prog_bar=True)
                let_the_other_run_ahead(self.global_step)
                return loss
        logger = lightning.pytorch.loggers.CSVLogger("logs", "", "")
        trainer_with(PotluckStrategy, max_epochs=1, logger=logger, log_every_n_steps=1).fit(Waiting(), batches(480, 8))
    """
    launch(shell, RUNNING_AHEAD + source, "--sync", "local", "--link", "20mbit,20ms").succeeds()
    with open("logs/metrics.csv", encoding="utf-8") as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["step's loss"]] == list(range(60))


def test_a_mean_that_ranks_log_differently_is_named(shell):
    source = "run = potluck.Run()\nrun.log({f'loss {run.rank}': 1}, mean=True)"
    assert "run.log got different names on different ranks" in launch(shell, source).error()


@pytest.mark.parametrize(("options", "rounds"), [((), 2), (("--link", "1gbit,1ms"), 1)])
def test_long_messages_take_one_round_in_a_pool(shell, options, rounds):
    source = """
        from potluck.utils.compat.torch_compat import collectives_started
        comm = potluck.Run()._comm
        messages, before = [bytes(range(250)) * 400, b"", b"x" * 385], collectives_started()
        assert comm.all_gather_bytes("gather", messages[comm.rank]) == messages
        assert comm.broadcast_bytes("broadcast", messages[comm.rank]) == messages[0]
        if comm.rank == 0:
            print(collectives_started() - before)
    """
    assert int(launch(shell, source, *options, ranks=3).succeeds().out) == 2 * rounds


def test_a_header_is_never_taken_for_data(shell):
    source = """
        run = potluck.Run()
        run.mean(0) if run.rank else run._comm.all_gather_bytes_async(b"gradients").wait()
    """
    assert "the ranks are in different collectives" in launch(shell, source, "--link", "1gbit,1ms").error()


def test_small_messages_overtake_bulk_ones(shell):
    source = """
        from potluck.distributed.bulk import BulkChannel
        from potluck.distributed.process_group import duplicate
        run, arrived = potluck.Run(), []
        channel = BulkChannel(duplicate(run._comm), 1e5, lambda peer, message: arrived.append(message))
        channel.open()
        channel.send(os.urandom(600_000))
        wait_until(lambda: sum(channel.sent.values()) > 20_000)
        for _ in range(3):
            run.mean(0)
        assert not arrived
        channel.join()
        print(len(arrived[0]), arrived[1])
    """
    assert launch(shell, source, "--link", "800kbit,10ms").succeeds().out.count("600000 None") >= 1


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_probe_finds_no_more_than_the_hosts_link_carries(shell, ranks):
    source = """
        from potluck.parallel.balancing.probe import probe_link
        run = potluck.Run()
        run.print(probe_link(run._comm, 1 << 30).star_rate(run.world_size))
    """
    rate = float(launch(shell, source, "--link", "1mbit,20ms", ranks=ranks).succeeds().out)
    assert 0.5 < rate * (ranks - 1) / 125_000 < 1.1


def test_ranks_that_took_different_numbers_of_steps_are_named(shell):
    source = """
        run, model = potluck.Run(sync="local"), mlp()
        model, optimizer = run.prepare(model, sgd(model))
        for _ in range(151 + run.rank):
            run.backward(model(torch.ones(4)).sum(), count=1)
        run.state_dict(model)
    """
    assert re.search(r"different numbers of steps \(151, 152\)", launch(shell, source).error())


def test_a_rank_that_is_sending_is_not_called_suspended(shell):
    source = """
        import potluck.distributed.watchdog
        potluck.distributed.watchdog._SLOW_SECONDS = 2
        run = potluck.Run()
        torch.distributed.broadcast(torch.zeros(150_000), 1)
    """
    assert "suspended" not in launch(shell, source, "--link", "800kbit,10ms").succeeds().err


@pytest.mark.parametrize("ranks", [2, 4])
def test_it_learns_through_a_link_too_thin_for_the_weights_and_the_host_sends_each_member_one_message(shell, ranks):
    source = """
        torch.manual_seed(0)
        run, words = potluck.Run(sync="local"), torch.randint(200, (32 * 60,))
        layers = nn.Embedding(2000, 256), nn.Linear(256, 1024), nn.Tanh(), nn.Linear(1024, 512), nn.Linear(512, 7)
        model = nn.Sequential(*layers)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 120)
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(words, 32, shuffle=True))
        for _ in run.epochs(2):
            for x in loader:
                run.backward(nn.functional.cross_entropy(model(x), x % 7))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                time.sleep(0.02)
        assert all(len(run.gather(weight.detach()[None].double().sum()).unique()) == 1 for weight in model.parameters())
        sent = run.gather(torch.tensor([sum(run._runtime.reducer.method._exchange.channel.sent.values())]))
        run.print(json.dumps([float((model(words).argmax(1) == words % 7).float().mean()), sent.tolist()]))
    """
    link = f"{ranks - 1}mbit,20ms"
    accuracy, (host, *members) = json.loads(launch(shell, source, "--link", link, ranks=ranks).succeeds().out)
    assert accuracy > 0.9
    # Passing on the others' messages would take three times as much. Changes at a loop's end may get no answer.
    assert 0 < host < 1.5 * sum(members)


def test_a_weight_that_thaws_and_a_loop_without_a_loader(shell):
    source = """
        run = potluck.Run(sync="local")
        model = nn.ParameterList([torch.zeros(3), torch.zeros(5, 5)])
        model[1].requires_grad_(False)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
        for step in range(90):
            model[1].requires_grad_(step >= 30)
            run.backward(-(1 + run.rank) * (model[0].sum() + model[1].sum()), count=1)
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.002 * (run.rank == 0))
            if step == 79:
                run.print(json.dumps([float(weight.mean()) for weight in run.state_dict(model).values()]))
    """
    assert json.loads(launch(shell, source, ranks=3).succeeds().out) == pytest.approx([160, 100], abs=1e-3)


@posix_only
@pytest.mark.parametrize(("step", "most"), [(100, 3), (150, 19)], ids=["a meeting a step", "steps share a meeting"])
def test_a_signal_to_one_rank_stops_all_at_a_near_step(shell, step, most):
    source = f"""
        run, model = potluck.Run(sync="local", checkpoint_dir="saved"), mlp()
        model, optimizer, loader = run.prepare(model, sgd(model), batches(1600, 8))
        for _ in run.epochs(1):
            for batch in loader:
                run.backward(squared_error(model, batch))
                optimizer.step()
                optimizer.zero_grad()
                if run.step >= {step}:
                    # In step, so that no rank is far ahead by chance.
                    run.mean(0)
                if run.step == {step} and run.rank == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
    """
    process = launch(shell, source, "--link", "20mbit,20ms")
    process.wait_for("saved step")
    assert step < int(re.search(r"saved step (\d+)", process.err)[1]) <= step + most


def test_waits_in_mean_get_a_note(shell):
    source = """
        run, model = potluck.Run(sync="local"), mlp()
        fit(run, model, batches(160, 8), lambda model, batch: squared_error(model, batch) + run.mean(0), 1)
    """
    assert "run.log({'loss': loss}, mean=True)" in launch(shell, source, "--link", "20mbit,200ms").succeeds().err


def test_a_host_takes_no_snapshot_in_most_steps(shell):
    source = """
        from potluck.training.checkpoint.checkpointer import Checkpointer
        taken, snapshot = [], Checkpointer.snapshot
        Checkpointer.snapshot = lambda *arguments: taken.append(1) or snapshot(*arguments)
        run, model = potluck.Run(), mlp()
        fit(run, model, batches(1600, 8), squared_error, 1)
        print(len(taken))
    """
    host, invite = shell.host("--sync", "local", shell.script(START + textwrap.dedent(source)))
    shell.join(invite, "script.py").succeeds()
    assert 2 <= int(host.succeeds().out.split()[-1]) < 100


@pytest.mark.parametrize(("sync", "most"), [("compressed", 20), ("local", 5)])
@needs_fake_device
def test_a_step_makes_few_copies_between_the_device_and_the_cpu(shell, sync, most):
    source = f"""
        from support import fake_device
        fake_device.install()
        run, counts = potluck.Run(sync="{sync}"), []
        model = nn.Sequential(nn.Linear(4, 128), *[nn.Linear(128, 128) for _ in range(12)], nn.Linear(128, 2))
        def loss_of(model, batch):
            counts.append(len(fake_device.copies))
            return squared_error(model, batch)
        fit(run, model, batches(8 * 24, 8), loss_of, 1)
        run.print((counts[-1] - counts[3]) / 20)
    """
    script = shell.script(START + textwrap.dedent(source))
    assert 2 < float(shell.potluck("launch", "--virtual", 2, script).succeeds().out) <= most
